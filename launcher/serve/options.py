"""The server's command line. The controller imports this too, so it needs only the standard library."""

import argparse
import ipaddress
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields

from launcher.contract.errors import ConfigError, Finding

DTYPES = ("auto", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Options:
    model: str
    name: str | None = None
    split: str | None = None
    engine: str = "torch"
    device: str = "auto"
    dtype: str = "auto"
    listen: str = "127.0.0.1"
    port: int = 8100
    api_key_env: str = "DDPCTL_API_KEY"
    max_context: int | None = None
    cache_tokens: int | None = None
    max_batch: int = 32
    max_queue: int = 256
    timeout: float = 60.0

    def arguments(self) -> tuple[str, ...]:
        given = ((field.name, getattr(self, field.name), field.default) for field in fields(self))
        return tuple(f"--{name.replace('_', '-')}={value}" for name, value, default in given if value != default)

    def ranges(self, layers: int, stages: int) -> list[range]:
        even = [layers // stages + (stage < layers % stages) for stage in range(stages)]
        counts = [int(count) if count.isdigit() else 0 for count in self.split.split(",")] if self.split else even
        if len(counts) != stages or sum(counts) != layers or min(counts) < 1:
            raise ConfigError(
                Finding(f"{counts} does not split {layers} layers over {stages} ranks, at least one each")
            )
        return [range(end - count, end) for count, end in zip(counts, itertools.accumulate(counts), strict=True)]


def parse_options(arguments: Sequence[str] | None = None) -> Options:
    parser = argparse.ArgumentParser(
        "python -m launcher.serve",
        description="One stage of a language model. Start one per rank, with the variables that torchrun sets.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--model", required=True, metavar="FOLDER")
    add("--name", help="what the API calls the model (default: as --model)")
    add("--split", metavar="N,N...", help="how many layers each rank runs (default: even)")
    add("--engine", choices=("torch", "mlx"))
    add("--device", help="for torch: cpu, mps, cuda:N (default: the best there is)")
    add("--dtype", choices=DTYPES)
    add("--listen", metavar="ADDRESS")
    add("--port", type=int)
    add("--api-key-env", metavar="NAME", help="the variable that holds the API key")
    add("--max-context", type=_positive, help="tokens in a prompt and its answer (default: the model's limit)")
    add("--cache-tokens", type=_positive, help="tokens that all running requests may cache together")
    add("--max-batch", type=_positive, help="requests answered at once")
    add("--max-queue", type=int, help="further requests that may wait")
    add("--timeout", type=float, metavar="SECONDS", help="the silence after which a stage counts as lost")
    return Options(**vars(parser.parse_args(arguments)))


def check_exposure(listen: str, key_variable: str, key: str | None) -> None:
    try:
        loopback = ipaddress.ip_address(listen).is_loopback
    except ValueError:
        loopback = listen == "localhost"
    if not loopback and not key:
        remedy = f"set {key_variable} in your environment, or remove `listen` and use `ddpctl forward`"
        raise ConfigError(Finding(f"listening on {listen} needs an API key", remedy))


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
