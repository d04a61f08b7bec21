"""Trains in the ways that scripts commonly save and resume: `resuming_script.py first|again STYLE...`.

The first run ends at step 4. In the next, attempt 0 crashes after step 8, and two more stand still after 12 and 16.
"""

import hashlib
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist

RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
EVERY, STEPS = 4, 20


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3))


def train(model, optimizer, first, last, save):
    for step in range(first + 1, last + 1):
        optimizer.zero_grad()
        model(torch.randn(4, 6, generator=torch.Generator().manual_seed(step * 10 + RANK))).square().mean().backward()
        optimizer.step()
        if step % EVERY == 0:
            save(step)


def whole_file(folder, last, saves, loads):
    model = torch.nn.parallel.DistributedDataParallel(network(), find_unused_parameters=True)
    optimizer, path, first = torch.optim.Adam(model.parameters()), f"{folder}/snapshot.pt", 0
    os.makedirs(folder, exist_ok=True)
    if loads(path):
        weights, moments, first = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    def save(step):
        if saves:
            torch.save([model.state_dict(), optimizer.state_dict(), step], path)

    train(model, optimizer, first, last, save)
    return first, model.parameters()


def rank_zero(folder, last):
    return whole_file(folder, last, RANK == 0, lambda _: sys.argv[1] == "again" and "undisturbed" not in folder)


def every_host(folder, last):
    return whole_file(folder, last, os.environ["LOCAL_RANK"] == "0", os.path.exists)


def sharded(folder, last):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(), mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters())
    first = max(map(int, os.listdir(folder))) if os.path.exists(folder) else 0

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if first:
        dcp.load(loaded := state(), checkpoint_id=f"{folder}/{first}")
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    train(model, optimizer, first, last, lambda step: dcp.save(state(), checkpoint_id=f"{folder}/{step}"))
    return first, [weight.full_tensor() for weight in model.parameters()]


def trainer(folder, last):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step >= last

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(20, (200, 8))]
    options = {"save_steps": EVERY, "save_total_limit": 2, "per_device_train_batch_size": 2, "disable_tqdm": True}
    options |= {"use_cpu": True, "ddp_backend": "gloo", "ddp_find_unused_parameters": True}
    found = get_last_checkpoint(folder) if os.path.isdir(folder) else None
    arguments = TrainingArguments(folder, max_steps=STEPS, **options)
    Trainer(model, arguments, train_dataset=data, callbacks=[Stop()]).train(resume_from_checkpoint=found)
    return int(found.rpartition("-")[2]) if found else 0, model.parameters()


def digest(weights):
    return hashlib.sha256(repr([weight.tolist() for weight in weights]).encode()).hexdigest()


def main():
    dist.init_process_group("gloo")
    last = EVERY if sys.argv[1] == "first" else 8 + EVERY * ATTEMPT
    for style in sys.argv[2:]:
        first, weights = globals()[style](f"checkpoints/{style}", last)
        print(f"{style} resumed from {first}")
        if last == STEPS:
            with tempfile.TemporaryDirectory() as folder:
                is_same = digest(weights) == digest(globals()[style](f"{folder}/undisturbed", STEPS)[1])
            print(f"{style} has the weights of an undisturbed run: {is_same}")
    dist.barrier()
    if last == 8 and RANK == 1:
        os._exit(1)
    if last in (8, 12, 16):
        open(f"stands-at-{last}", "w").close()
        time.sleep(600)
    dist.destroy_process_group()


main()
