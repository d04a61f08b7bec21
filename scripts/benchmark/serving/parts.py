"""The work that is measured. Each part yields rows of the table."""

import concurrent.futures
import contextlib
import functools
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

from scripts.benchmark.serving.servers import Server, Setup, ddpctl, llama

Row = tuple[str, str, str, str]
Work = Callable[[Server, int], float]  # from a server and the round's number to a figure

_PRECISIONS = {"float32": (), "8 bits": ("--quantize=int8",)}
_STORY = (
    "The lighthouse stood on a rock at the end of the bay, and its keeper had not left it for eleven years. Every "
    "evening she climbed the stairs, trimmed the wick and wrote the weather in a green book. Ships passed far out, "
    "and none of them ever came closer, until one morning in March a small boat with a torn sail drifted in on the "
    "tide. In it lay a wooden box, a map of an island that she did not know, and a letter that began with her name."
)
_PROSE = " ".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types")).split()


def one_request(setup: Setup) -> Iterator[Row]:
    def work(server: Server, number: int) -> float:
        return _speed(server, _requests(number, 1, words=(10, 10), tokens=(96, 96)))

    for precision, servers in _pairs(setup, slots=1, context=512):
        yield _versus(f"One request, {precision}", _race(servers, work, setup.rounds), "tokens/s")


def many_requests(setup: Setup) -> Iterator[Row]:
    def work(temperature: float, server: Server, number: int) -> float:
        requests = _requests(number + int(1000 * temperature), 32, words=(6, 30), tokens=(16, 32))
        return _speed(server, [{**request, "temperature": temperature} for request in requests])

    for precision, servers in _pairs(setup, slots=32, context=256):
        for name, temperature in (("greedy", 0), ("at temperature 0.7", 0.7)):
            speeds = _race(servers, functools.partial(work, temperature), setup.rounds)
            yield _versus(f"32 requests, {name}, {precision}", speeds, "tokens/s")


def first_token(setup: Setup) -> Iterator[Row]:
    for precision, servers in _pairs(setup, slots=1, context=2048):
        yield from _first_tokens(precision, servers, setup.rounds)


def _first_tokens(precision: str, servers: Sequence[Server], rounds: int) -> Iterator[Row]:
    histories = {server: _seven_turns(server) for server in servers}

    def eighth_turn(server: Server, number: int) -> float:
        messages = [*histories[server], _question(7 + number)]
        return 1000 * _timed(lambda: _chat(server, messages, 1))[0]

    def repeated(server: Server, number: int) -> float:
        return eighth_turn(server, rounds - 1)

    yield _versus(f"First token of a chat's eighth turn, {precision}", _race(servers, eighth_turn, rounds), "ms")
    yield _versus(f"First token of a repeated prompt, {precision}", _race(servers, repeated, 3 * rounds), "ms")


def copying(setup: Setup) -> Iterator[Row]:
    body = {"prompt": f"Passage:\n{_STORY}\n\nThe same passage again:\nThe", "max_tokens": 90, "temperature": 0}
    with ddpctl(setup, "--speculation=ngram", round_trip=0.02) as on, ddpctl(setup, round_trip=0.02) as off:
        # This also puts the prompt into the prefix cache, so that the rounds time only the answer.
        texts = [server.ask("/v1/completions", body)["choices"][0]["text"] for server in (on, off)]
        if texts[0] != texts[1] or texts[0].strip() not in _STORY:
            sys.exit(f"error: the answers are not both the passage: {texts}")
        speeds = _race([on, off], lambda server, number: _speed(server, [body]), setup.rounds)
    yield _versus("Copying a passage, with a round trip of 20 ms", speeds, "tokens/s", "no speculation")


def memory(setup: Setup) -> Iterator[Row]:
    def weights(*options: str) -> float:
        with ddpctl(setup, "--dtype=bfloat16", "--cache-tokens=16", *options) as server:
            return float(sum(stage["memory"] for stage in server.ask("/pipeline")["stages"]) / 1e6)

    yield _versus("Both stages' weights in 4 bits", [weights("--quantize=int4"), weights()], "MB", "16 bits")
    with ddpctl(setup, "--quantize=int8", "--max-context=2048") as server:
        held = []
        for half in range(2):
            _speed(server, _requests(half, setup.soak // 2, words=(1, 4), tokens=(1, 4)))
            held.insert(0, server.resident() / 1e6)
    yield _versus(f"Resident memory after {setup.soak:,} requests", held, "MB", f"after {setup.soak // 2:,}")


def perplexity(setup: Setup) -> Iterator[Row]:
    def measure(*options: str) -> float:
        passages = [" ".join(_PROSE[start : start + 400]) for start in range(0, 1600, 400)]
        with ddpctl(setup, *options) as server:
            reply = server.ask("/v1/completions", {"prompt": passages, "max_tokens": 0, "echo": True, "logprobs": 0})
        scores = [score for choice in reply["choices"] for score in choice["logprobs"]["token_logprobs"][1:]]
        return math.exp(-statistics.fmean(scores))

    exact = measure()
    for kind in ("int8", "int4"):
        found = measure(f"--quantize={kind}")
        yield f"Perplexity with `{kind}`", f"{found:.2f}", f"float32: {exact:.2f}", f"{found / exact:.3f}"


def _pairs(setup: Setup, slots: int, context: int) -> Iterator[tuple[str, list[Server]]]:
    for precision, gguf in setup.gguf.items():
        with contextlib.ExitStack() as stack:
            makers = ddpctl(setup, *_PRECISIONS[precision]), llama(setup, gguf, slots, context)
            servers = [stack.enter_context(maker) for maker in makers]
            for server in servers:
                _speed(server, _requests(-1, slots, words=(1, 2), tokens=(2, 2)))
            yield precision, servers


def _race(servers: Sequence[Server], work: Work, rounds: int) -> list[float]:
    """Returns each server's median. They take turns, and the order changes with each round."""
    figures: dict[Server, list[float]] = {server: [] for server in servers}
    for number in range(rounds):
        for server in reversed(servers) if number % 2 else servers:
            before = server.cpu_seconds()
            figures[server].append(work(server, number))
            spent = server.cpu_seconds() - before
            print(f"contender {servers.index(server)}: {figures[server][-1]:.1f}, {spent:.2f} CPU s", file=sys.stderr)
    return [statistics.median(own) for own in figures.values()]


def _versus(work: str, figures: Sequence[float], unit: str, peer: str = "llama.cpp") -> Row:
    own, other = (f"{figure:,.{1 if unit == 'tokens/s' else 0}f} {unit}" for figure in figures)
    return work, own, f"{peer}: {other}", f"{figures[0] / figures[1]:.2f}"


def _requests(seed: int, count: int, words: tuple[int, int], tokens: tuple[int, int]) -> list[dict[str, Any]]:
    """Every seed gives the same lengths. Prompts start with random numbers, so that caches hold almost none of them."""
    lengths, numbers = random.Random(count), random.Random(str(seed))
    return [
        {
            "prompt": " ".join([f"{numbers.randrange(1000)}.", *_STORY.split()[: lengths.randint(*words)]]),
            "max_tokens": lengths.randint(*tokens),
            "temperature": 0,
            "seed": number,
        }
        for number in range(count)
    ]


def _speed(server: Server, requests: Sequence[dict[str, Any]]) -> float:
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        seconds, replies = _timed(lambda: list(pool.map(functools.partial(server.ask, "/v1/completions"), requests)))
    return float(sum(reply["usage"]["completion_tokens"] for reply in replies) / seconds)


def _seven_turns(server: Server) -> list[dict[str, str]]:
    messages = []
    for turn in range(7):
        messages.append(_question(turn))
        messages.append({"role": "assistant", "content": _chat(server, messages, 16)})
    return messages


def _question(turn: int) -> dict[str, str]:
    return {"role": "user", "content": " ".join([f"{turn + 1}. Explain:", *_PROSE[40 * turn : 40 * turn + 40]])}


def _chat(server: Server, messages: Sequence[dict[str, str]], tokens: int) -> str:
    reply = server.ask("/v1/chat/completions", {"messages": messages, "max_tokens": tokens, "temperature": 0})
    return str(reply["choices"][0]["message"]["content"] or "")


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result
