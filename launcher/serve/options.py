"""The server's command line. The controller imports this too, so it needs only the standard library."""

import argparse
import ipaddress
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Literal, get_args

from launcher.contract.checkpoint import Dtype, EngineName, Quantize, Speculation
from launcher.contract.errors import ConfigError, Finding

LINK_KEY = "DDPCTL_LINK_KEY"  # the run's secret, which the stages share
LINK_ADDRESS, LINK_PORT = "DDPCTL_LINK_ADDRESS", "DDPCTL_LINK_PORT"  # where the stage before dials this one
HOST_NAME = "DDPCTL_STAGE_HOST"


@dataclass(frozen=True)
class ServerOptions:
    model: str
    source: Literal["folder", "hub"] = "folder"
    name: str | None = None
    split: str | None = None
    engine: EngineName = "torch"
    device: str = "auto"
    dtype: Dtype = "auto"
    quantize: Quantize | None = None
    adapter: str | None = None
    speculation: Speculation = "ngram"
    listen: str = "127.0.0.1"
    port: int = 8100
    api_key_env: str = "DDPCTL_API_KEY"
    max_context: int | None = None
    cache_tokens: int | None = None
    max_batch: int = 32
    max_queue: int = 256
    timeout: float = 60.0
    alias: str | None = None
    cors: str = ""

    def arguments(self) -> tuple[str, ...]:
        given = ((field.name, getattr(self, field.name), field.default) for field in fields(self))
        return tuple(f"--{name.replace('_', '-')}={value}" for name, value, default in given if value != default)

    def ranges(self, layers: int, stages: int) -> list[range]:
        even = [even_share(layers, stages, stage) for stage in range(stages)]
        counts = [int(count) if count.isdigit() else 0 for count in self.split.split(",")] if self.split else even
        if len(counts) != stages or sum(counts) != layers or min(counts) < 1:
            raise ConfigError(
                Finding(f"{counts} does not split {layers} layers over {stages} ranks, at least one each")
            )
        return [range(end - count, end) for count, end in zip(counts, itertools.accumulate(counts), strict=True)]


def even_share(layers: int, stages: int, stage: int) -> int:
    """Returns a stage's number of layers in an even split. The first stages take the remainder."""
    share, remainder = divmod(layers, stages)
    return share + 1 if stage < remainder else share


def parse_options(arguments: Sequence[str] | None = None) -> ServerOptions:
    parser = argparse.ArgumentParser(
        "python -m launcher.serve",
        description="One stage of a language model. Start one per rank, with the variables that torchrun sets.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--model", required=True, metavar="FOLDER")
    add("--source", choices=("folder", "hub"), help="with hub, --model is a name there, and is downloaded")
    add("--name", help="what the API calls the model (default: as --model)")
    add("--split", metavar="N,N...", help="how many layers each rank runs (default: even)")
    add("--engine", choices=get_args(EngineName))
    add("--device", help="cpu; for torch mps, cuda or cuda:N; for MLX gpu (default: the best there is)")
    add("--dtype", choices=get_args(Dtype))
    add("--quantize", choices=get_args(Quantize))
    add("--adapter", metavar="FOLDER", help="a PEFT LoRA to merge into the model")
    add("--speculation", choices=get_args(Speculation))
    add("--listen", metavar="ADDRESS")
    add("--port", type=int)
    add("--api-key-env", metavar="NAME", help="the variable that holds the API key")
    add("--max-context", type=_positive, help="tokens in a prompt and its answer (default: the model's limit)")
    add("--cache-tokens", type=_positive, help="tokens that all running requests may cache together")
    add("--max-batch", type=_positive, help="requests answered at once")
    add("--max-queue", type=int, help="further requests that may wait")
    add("--timeout", type=float, metavar="SECONDS", help="the silence after which a stage counts as lost")
    add("--alias", help="another name that requests may give for the model")
    add("--cors", metavar="ORIGIN,...", help="the origins whose pages may call the API")
    return ServerOptions(**vars(parser.parse_args(arguments)))


def check_exposure(listen: str, key_variable: str, key: str | None) -> None:
    try:
        loopback = ipaddress.ip_address(listen).is_loopback
    except ValueError:
        loopback = listen == "localhost"
    if not loopback and not key:
        remedy = f"set {key_variable} in your environment, or remove `listen` and use `ddpctl forward`"
        raise ConfigError(Finding(f"listening on {listen} needs an API key", remedy))


def as_browsers_write(origin: str) -> str:
    origin = origin.lower().rstrip("/")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
