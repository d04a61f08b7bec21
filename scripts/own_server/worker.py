"""Every rank but 0: holds a whole model, and streams its answers to server.py."""

import argparse
from datetime import timedelta

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer


class ToServer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            dist.send_object_list([text], dst=0)
        if stream_end:
            dist.send_object_list([None], dst=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    name = parser.parse_args().model
    dist.init_process_group("gloo", timeout=timedelta(days=365))
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    dist.barrier()
    while True:
        box = [{}]
        dist.recv_object_list(box, src=0)
        prompt = tokenizer.apply_chat_template(box[0]["messages"], add_generation_prompt=True, return_tensors="pt")
        streamer = ToServer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        model.generate(**prompt, max_new_tokens=box[0]["max_tokens"], do_sample=False, streamer=streamer)
        print(f"rank {dist.get_rank()} answered a request")


if __name__ == "__main__":
    main()
