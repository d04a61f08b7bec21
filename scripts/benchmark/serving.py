"""Compares the inference server with transformers, and prints the result as Markdown. Linux; about six minutes.

    python -m scripts.benchmark.serving [--model NAME] [--rounds N]

It needs ddpctl[serve], and accelerate for transformers' own pipeline.

Every contender runs in float32 with one thread per process, and two processes on loopback stand for two hosts.
All stay loaded and take turns on the same greedy requests, so that a change in the machine's load meets them all.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

from launcher.contract.events import ignore
from launcher.models.source import download, open_folder, open_hub
from launcher.ops.apiclient import ApiClient, ApiFailure

Request = tuple[str, int]  # a prompt, and its max_tokens

STORY = (
    "The lighthouse stood on a rock at the end of the bay, and its keeper had not left it for eleven years. Every "
    "evening she climbed the stairs, trimmed the wick and wrote the weather in a green book. Ships passed far out, "
    "and none of them ever came closer, until one morning in March a small boat with a torn sail drifted in on the "
    "tide. In it lay a wooden box, a map of an island that she did not know, and a letter that began with her name."
)


def make_requests(count: int, words: tuple[int, int], tokens: tuple[int, int]) -> list[Request]:
    chance = random.Random(count)
    return [(" ".join(STORY.split()[: chance.randint(*words)]), chance.randint(*tokens)) for _ in range(count)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Contender:
    def __init__(self, stack: contextlib.ExitStack, name: str, arguments: list[str], ranks: int) -> None:
        self.name = name
        self.processes: list[subprocess.Popen[str]] = []
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        for rank in map(str, range(ranks)):
            env = {**os.environ, **group, "RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}
            env.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", CUDA_VISIBLE_DEVICES="", DDPCTL_API_KEY="")
            output = subprocess.DEVNULL if isinstance(self, Ddpctl) else subprocess.PIPE
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=output, text=True)
            self.processes.append(stack.enter_context(process))
            stack.callback(process.kill)

    def answer(self, requests: list[Request]) -> list[tuple[str, int]]:
        """Each request's text, and its length in tokens."""
        raise NotImplementedError

    def memory(self, field: str) -> str:
        reports = (Path(f"/proc/{process.pid}/status").read_text() for process in self.processes)
        sizes = (int(re.findall(rf"{field}:\s+(\d+)", report)[0]) * 1024 for report in reports)
        return " + ".join(f"{size / 1e6:.0f}" for size in sizes) + " MB"

    def cpu_seconds(self) -> float:
        fields = (
            Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split() for process in self.processes
        )
        return sum(int(field[11]) + int(field[12]) for field in fields) / os.sysconf("SC_CLK_TCK")


class Transformers(Contender):
    def __init__(self, stack: contextlib.ExitStack, name: str, folder: Path, ranks: int) -> None:
        super().__init__(stack, name, [__file__, f"--model={folder}", "--baseline"], ranks)

    def answer(self, requests: list[Request]) -> list[tuple[str, int]]:
        for process in self.processes:
            print(json.dumps(requests), file=process.stdin, flush=True)
        replies = [process.stdout.readline() for process in self.processes if process.stdout]
        return [(text, count) for text, count in json.loads(replies[0])]


class Ddpctl(Contender):
    def __init__(self, stack: contextlib.ExitStack, name: str, folder: Path, ranks: int) -> None:
        port = free_port()
        arguments = ["-m", "launcher.serve", f"--model={folder}", f"--port={port}", "--dtype=float32"]
        super().__init__(stack, name, arguments, ranks)
        self.client = ApiClient(f"http://127.0.0.1:{port}")
        while all(process.poll() is None for process in self.processes):
            with contextlib.suppress(ApiFailure):
                self.client.get("/health")
                return
            time.sleep(0.2)
        sys.exit("the server did not start")

    def answer(self, requests: list[Request]) -> list[tuple[str, int]]:
        bodies = [{"prompt": prompt, "max_tokens": most, "temperature": 0} for prompt, most in requests]
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            return [(text, count or 0) for text, count in pool.map(self.client.complete, bodies)]

    def busy_seconds(self) -> list[float]:
        return [
            float(n)
            for n in re.findall(r"^ddpctl_stage_busy_seconds_total\S* (\S+)", self.client.get("/metrics"), re.M)
        ]


def baseline(folder: str) -> None:
    """One process of a transformers contender: a line of requests in, a line of answers out."""
    import torch
    import transformers
    from transformers.distributed import DistributedConfig

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ranks = int(os.environ["WORLD_SIZE"])
    split = {"distributed_config": DistributedConfig(pp_size=ranks)} if ranks > 1 else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **split)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for line in sys.stdin:
        prompts, limits = zip(*json.loads(line), strict=True)
        batch = tokenizer(list(prompts), return_tensors="pt", padding=True)
        rows = model.generate(**batch, max_new_tokens=max(limits), do_sample=False)[:, batch.input_ids.shape[1] :]
        answers = []
        for row, limit in zip(rows.tolist(), limits, strict=True):
            ended = row.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in row else limit
            answers.append((tokenizer.decode(row[: min(limit, ended)], skip_special_tokens=True), min(limit, ended)))
        print(json.dumps(answers), flush=True)


def race(contenders: list[Contender], requests: list[Request], rounds: int) -> list[tuple[str, str, int]]:
    """For each contender: its speed, its processor time per token, and how many answers equal the first's."""
    speeds: list[list[float]] = [[] for _ in contenders]
    costs: list[list[float]] = [[] for _ in contenders]
    answers = {}
    for _ in range(rounds):
        for number, contender in enumerate(contenders):
            cpu, began = contender.cpu_seconds(), time.perf_counter()
            answers[number] = contender.answer(requests)
            tokens = sum(count for _, count in answers[number])
            speeds[number].append(tokens / (time.perf_counter() - began))
            costs[number].append((contender.cpu_seconds() - cpu) / tokens)
            print(f"{contender.name}: {len(requests)} at once, {speeds[number][-1]:.1f} tokens/s", file=sys.stderr)
    medians = [statistics.median(own) for own in speeds]
    return [
        (
            f"{medians[number]:.1f} ({medians[number] / medians[0]:.2f}x)",
            f"{statistics.median(costs[number]) * 1000:.1f}",
            sum(own == first for own, first in zip(answers[number], answers[0], strict=True)),
        )
        for number in range(len(contenders))
    ]


def compare(folder: Path, rounds: int, soak: int) -> None:
    with contextlib.ExitStack() as stack:
        server = Ddpctl(stack, "ddpctl, 2 stages", folder, 2)
        contenders = [
            Transformers(stack, "transformers `generate`", folder, 1),
            Transformers(stack, "transformers `pp_size=2`", folder, 2),
            Ddpctl(stack, "ddpctl, 1 stage", folder, 1),
            server,
        ]
        for contender in contenders:
            contender.answer(make_requests(2, (8, 30), (4, 4)))
        one = race(contenders, make_requests(1, (30, 30), (64, 64)), rounds)
        busy = server.busy_seconds()
        many = race(contenders, make_requests(32, (6, 80), (8, 64)), rounds)
        shares = [
            f"{(after - before) / rounds:.1f} s" for before, after in zip(busy, server.busy_seconds(), strict=True)
        ]
        print("| | 1 request, tokens/s | 32 requests, tokens/s | CPU ms per token, 1 / 32 | Same text | Peak memory |")
        print("|---|---|---|---|---|---|")
        for contender, alone, together in zip(contenders, one, many, strict=True):
            cells = [alone[0], together[0], f"{alone[1]} / {together[1]}", f"{alone[2] + together[2]} of 33"]
            print(f"| {contender.name} | {' | '.join(cells)} | {contender.memory('VmHWM')} |")
        print(f"\nFor the 32 requests, the two stages computed for {' and '.join(shares)}.")
        held = [f"{server.memory('VmRSS')} after the table's requests"]
        for done in (soak // 2, soak):
            server.answer(make_requests(soak // 2, (1, 20), (1, 6)))
            held.append(f"{server.memory('VmRSS')} after {done:,} more")
        print(f"They held {', '.join(held)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--rounds", type=int, default=3, help="the table shows their medians")
    parser.add_argument("--soak", type=int, default=1000, help="short requests after which memory is read again")
    parser.add_argument("--baseline", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.baseline:
        return baseline(options.model)
    local = os.path.isdir(options.model)
    source = open_folder(Path(options.model)) if local else download(open_hub(options.model), ignore)
    compare(source.folder, options.rounds, options.soak)


if __name__ == "__main__":
    main()
