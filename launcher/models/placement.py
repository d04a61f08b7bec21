"""From what the hosts have to which layers each one runs. Pure."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from launcher.config.model import Host, Serve
from launcher.contract.checkpoint import Checkpoint, Dtype, EngineName
from launcher.contract.errors import Refused
from launcher.contract.facts import Gpu, Identity, Memory, Survey
from launcher.models.sizes import measure
from launcher.models.speed import predict
from launcher.plan.layers import Room, Sizes, split_layers
from launcher.plan.roles import gpus_of, needs_gpu, stated_gpus
from launcher.serve.architectures import check_supported, longest_context
from launcher.serve.options import even_share

# Without `max_context`, a model fits if it leaves room for this many tokens. It then gets as many as there is room for.
LEAST_CONTEXT = 2048
METAL_LIMIT = " within Metal's limit, which `sudo sysctl iogpu.wired_limit_mb=MEGABYTES` raises"
_CLEARLY = 1.2

Speeds = Mapping[str, Sequence[float]]  # by host, and for each rank: bytes of weights a second


@dataclass(frozen=True)
class Share:
    """One host's part."""

    engine: EngineName
    layers: range
    weights: int  # bytes in memory
    device: str = "auto"  # the kind that its stages must get, or "auto" where none was planned


class Fewer(NamedTuple):
    """Some of the hosts, on which the model fits too."""

    hosts: tuple[str, ...]
    speed: float


@dataclass(frozen=True)
class Placement:
    shares: Mapping[str, Share]
    split: tuple[int, ...]  # layers per rank
    dtype: Dtype
    context: int
    cache_tokens: int
    overdrawn: bool  # it needs more memory than is free now
    speed: float | None = None  # tokens/s of one answer, if the devices were measured
    faster: Fewer | None = None


def engine_of(host: Host, identity: Identity) -> EngineName:
    return host.engine or ("mlx" if _apple_silicon(identity) else "torch")


def place(
    checkpoint: Checkpoint,
    serve: Serve,
    hosts: Sequence[Host],
    surveys: Mapping[str, Survey],
    procs: Mapping[str, int],
    speeds: Speeds | None = None,
) -> Placement:
    """Shares the model's layers out over `hosts`, which are those with ranks, in rank order."""
    engines = {host.name: engine_of(host, surveys[host.name].identity) for host in hosts}
    check_supported(checkpoint, set(engines.values()))
    dtype = checkpoint.dtype if serve.dtype == "auto" else serve.dtype
    longest = longest_context(checkpoint, set(engines.values()))
    rooms = _rooms(hosts, surveys, procs, speeds)
    sizes, least = measure(checkpoint, dtype), min(longest, serve.max_context or LEAST_CONTEXT)
    try:
        split, overdrawn = split_layers(sizes, rooms, least), False
    except Refused:
        if not all(host.layers for host in hosts):
            raise
        # Whoever sets every host's layers may know that the systems can free more than they report.
        emptied = {name: _emptied(survey) for name, survey in surveys.items()}
        split, overdrawn = (
            replace(split_layers(sizes, _rooms(hosts, emptied, procs, None), least), cache_tokens=least),
            True,
        )
    shares, devices = {}, {host.name: _device(host, surveys[host.name]) for host in hosts}
    for name, engine in engines.items():
        own = [rank for rank, room in enumerate(rooms) if room.host == name]
        layers = range(split.layers[own[0]].start, split.layers[own[-1]].stop)
        shares[name] = Share(engine, layers, sum(split.weights[rank] for rank in own), devices[name])
    context = min(longest, serve.max_context or longest, split.cache_tokens)
    cache_tokens = min(split.cache_tokens, context * serve.max_batch)
    speed = predict(sizes, rooms, split)
    faster = _faster(sizes, rooms, least, speed) if speed else None
    return Placement(shares, tuple(map(len, split.layers)), dtype, context, cache_tokens, overdrawn, speed, faster)


def _faster(sizes: Sizes, rooms: Sequence[Room], context: int, speed: float) -> Fewer | None:
    """Leaves out the slowest hosts, one more at a time, and returns the best choice that is clearly faster."""
    hosts = list(dict.fromkeys(room.host for room in sorted(rooms, key=lambda room: -(room.speed or 0))))
    choices = []
    for count in range(1, len(hosts)):
        kept = [replace(room, layers=None) for room in rooms if room.host in hosts[:count]]
        with contextlib.suppress(Refused):
            choices.append(Fewer(tuple(hosts[:count]), predict(sizes, kept, split_layers(sizes, kept, context)) or 0))
    return max((one for one in choices if one.speed > _CLEARLY * speed), key=lambda one: one.speed, default=None)


def _emptied(survey: Survey) -> Survey:
    gpus = tuple(gpu._replace(memory=Memory(gpu.memory.total, gpu.memory.total)) for gpu in survey.gpus)
    amd_gpus = tuple(Memory(card.total, card.total) for card in survey.amd_gpus)
    return survey._replace(memory=Memory(survey.memory.total, survey.memory.total), gpus=gpus, amd_gpus=amd_gpus)


def _rooms(
    hosts: Sequence[Host], surveys: Mapping[str, Survey], procs: Mapping[str, int], speeds: Speeds | None
) -> list[Room]:
    ranks = [(host, rank) for host in hosts for rank in range(procs[host.name])]
    pools = [_pool(host, surveys[host.name], rank) for host, rank in ranks]
    users = Counter(pool for pool, _ in pools)
    rooms = []
    for (host, rank), (pool, memory) in zip(ranks, pools, strict=True):
        layers = None if host.layers is None else even_share(host.layers, procs[host.name], rank)
        survey = surveys[host.name]
        on_a_gpu = bool(_cuda_gpus(host, survey) or _amd_gpus(host, survey)) or _apple_silicon(survey.identity)
        repacks = engine_of(host, survey.identity) == "torch" and not on_a_gpu
        limit = METAL_LIMIT if memory == survey.metal_limit else ""
        speed = speeds[host.name][rank] if speeds else None
        rooms.append(Room(host.name, memory // users[pool], layers, copies_head=repacks, limit=limit, speed=speed))
    return rooms


def _pool(host: Host, survey: Survey, rank: int) -> tuple[tuple[str, int | None], int]:
    """The memory that a rank loads into, and its size. Several ranks, and even hosts, may share one."""
    if cards := _amd_gpus(host, survey):
        return (survey.identity.machine, rank % len(cards)), cards[rank % len(cards)].available
    gpus = _cuda_gpus(host, survey)
    # A GPU that shares the system's memory, as a DGX Spark's does, reports none of its own.
    if gpus and (gpu := gpus[rank % len(gpus)]).memory.total:
        return (survey.identity.machine, gpu.number), gpu.memory.available
    return (survey.identity.machine, None), min(survey.memory.available, survey.metal_limit or survey.memory.available)


def _cuda_gpus(host: Host, survey: Survey) -> list[Gpu]:
    lacks_cuda = survey.python is not None and survey.python.lacks_cuda
    return [] if lacks_cuda or engine_of(host, survey.identity) != "torch" else gpus_of(host, survey.gpus)


def _amd_gpus(host: Host, survey: Survey) -> tuple[Memory, ...]:
    """ROCm's order of the cards is not known, so each counts as the one with the least room."""
    uses_rocm = survey.python and survey.python.has_rocm and engine_of(host, survey.identity) == "torch"
    if not uses_rocm or not survey.amd_gpus or stated_gpus(host) == 0:
        return ()
    return (min(survey.amd_gpus, key=lambda card: card.available),) * len(survey.amd_gpus)


def _device(host: Host, survey: Survey) -> str:
    if _apple_silicon(survey.identity):
        return "cpu" if stated_gpus(host) == 0 else "gpu" if engine_of(host, survey.identity) == "mlx" else "mps"
    return "cuda" if _cuda_gpus(host, survey) or needs_gpu(host, survey.gpus) else "auto"


def _apple_silicon(identity: Identity) -> bool:
    return identity.family == "darwin" and identity.arch in ("arm64", "aarch64")
