"""From what the hosts have to which layers each one runs. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from launcher.config.model import Host, Serve
from launcher.contract.checkpoint import Checkpoint
from launcher.contract.errors import Refused
from launcher.contract.facts import Identity, Memory, Survey
from launcher.models.sizes import measure
from launcher.plan.layers import Room, split_layers
from launcher.plan.roles import gpus_of
from launcher.serve.architectures import check_supported, longest_context

# Without `max_context`, a model fits if it leaves room for this many tokens. It then gets as many as there is room for.
LEAST_CONTEXT = 2048


@dataclass(frozen=True)
class Share:
    """One host's part."""

    engine: str
    layers: range
    weights: int  # bytes in memory


@dataclass(frozen=True)
class Placement:
    shares: Mapping[str, Share]
    split: tuple[int, ...]  # layers per rank
    dtype: str
    context: int
    cache_tokens: int
    overdrawn: bool  # it needs more memory than is free now


def engine_of(host: Host, identity: Identity) -> str:
    return host.engine or ("mlx" if _apple_silicon(identity) else "torch")


def place(
    checkpoint: Checkpoint, serve: Serve, hosts: Sequence[Host], surveys: Mapping[str, Survey], procs: Mapping[str, int]
) -> Placement:
    """`hosts` are those with ranks, in rank order."""
    engines = {host.name: engine_of(host, surveys[host.name].identity) for host in hosts}
    check_supported(checkpoint, set(engines.values()))
    dtype = checkpoint.dtype if serve.dtype == "auto" else serve.dtype
    longest = longest_context(checkpoint, set(engines.values()))
    rooms = _rooms(hosts, surveys, procs)
    sizes, least = measure(checkpoint, dtype), min(longest, serve.max_context or LEAST_CONTEXT)
    try:
        split, overdrawn = split_layers(sizes, rooms, least), False
    except Refused:
        if not all(host.layers for host in hosts):
            raise
        # Whoever sets every host's layers may know that the systems can free more than they report.
        emptied = {name: _emptied(survey) for name, survey in surveys.items()}
        split, overdrawn = replace(split_layers(sizes, _rooms(hosts, emptied, procs), least), cache_tokens=least), True
    shares = {}
    for name, engine in engines.items():
        own = [rank for rank, room in enumerate(rooms) if room.host == name]
        layers = range(split.layers[own[0]].start, split.layers[own[-1]].stop)
        shares[name] = Share(engine, layers, sum(split.weights[rank] for rank in own))
    context = min(longest, serve.max_context or longest, split.cache_tokens)
    cache_tokens = min(split.cache_tokens, context * serve.max_batch)
    return Placement(shares, tuple(map(len, split.layers)), dtype, context, cache_tokens, overdrawn)


def _emptied(survey: Survey) -> Survey:
    gpus = tuple(gpu._replace(memory=Memory(gpu.memory.total, gpu.memory.total)) for gpu in survey.gpus)
    return survey._replace(memory=Memory(survey.memory.total, survey.memory.total), gpus=gpus)


def _rooms(hosts: Sequence[Host], surveys: Mapping[str, Survey], procs: Mapping[str, int]) -> list[Room]:
    ranks = [(host, rank) for host in hosts for rank in range(procs[host.name])]
    pools = [_pool(host, surveys[host.name], rank) for host, rank in ranks]
    users = Counter(pool for pool, _ in pools)
    rooms = []
    for (host, rank), (pool, memory) in zip(ranks, pools, strict=True):
        count = procs[host.name]
        layers = None if host.layers is None else host.layers // count + (rank < host.layers % count)
        identity = surveys[host.name].identity
        repacks = pool[1] is None and engine_of(host, identity) == "torch" and not _apple_silicon(identity)
        rooms.append(Room(host.name, memory // users[pool], layers, copies_head=repacks))
    return rooms


def _pool(host: Host, survey: Survey, rank: int) -> tuple[tuple[str, int | None], int]:
    """The memory that a rank loads into, and its size. Several ranks, and even hosts, may share one."""
    gpus = gpus_of(host, survey.gpus)
    cpu_build = survey.python and survey.python.packages.get("torch", "").endswith("+cpu")
    if gpus and not cpu_build and engine_of(host, survey.identity) == "torch" and not _apple_silicon(survey.identity):
        gpu = gpus[rank % len(gpus)]
        return (survey.identity.machine, gpu.number), gpu.memory.available
    return (survey.identity.machine, None), survey.memory.available


def _apple_silicon(identity: Identity) -> bool:
    return identity.family == "darwin" and identity.arch in ("arm64", "aarch64")
