"""Which device of which host runs which layers of a GGUF model, in llama.cpp's terms. Pure."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launcher.config.model import Serve
from launcher.contract.errors import Finding, Refused
from launcher.contract.gguf import Gguf
from launcher.contract.llama import Build, Device
from launcher.models.placement import LEAST_CONTEXT
from launcher.plan.layers import Room, Sizes, split_layers
from launcher.plan.network import Site
from launcher.plan.roles import gpus_of, stated_gpus
from launcher.serve.options import even_share

CPU = "CPU"
MAX_DEVICES = 15  # llama.cpp schedules 16 backends, of which the first host's CPU is one
_MAX_LAYERS = 512  # llama.cpp's limit too
_SMALLER = "change `layers` if it is set, free some memory, add a host, or choose a smaller max_context or file"


@dataclass(frozen=True)
class Stage:
    host: str
    device: str  # as its own host names it
    layers: range
    weights: int


@dataclass(frozen=True)
class GgufPlacement:
    stages: tuple[Stage, ...]  # in the order of their layers
    context: int
    cache_tokens: int


def place(gguf: Gguf, serve: Serve, sites: Sequence[Site], builds: Mapping[str, Build]) -> GgufPlacement:
    """Shares the layers out by free memory. The first of `sites` runs llama-server."""
    devices = {site.name: devices_of(site, builds[site.name]) for site in sites}
    on_a_gpu = bool(devices[sites[0].name])
    # llama.cpp can leave only the first layers on its own CPU. Its own GPUs come last, so that logits cross no link.
    ordered = [*sites[1:], sites[0]] if on_a_gpu else sites
    slots = [(site, device) for site in ordered for device in devices[site.name] or [None]]
    if len(slots) - (0 if on_a_gpu else 1) > MAX_DEVICES:
        message = f"the hosts have {len(slots)} devices, and llama.cpp joins at most {MAX_DEVICES}"
        raise Refused(Finding(message, "leave some out with -H or `devices`"))
    longest = gguf.number("context_length") or serve.max_context or LEAST_CONTEXT
    least = min(longest, serve.max_context or LEAST_CONTEXT)
    sizes, rooms = measure(gguf, with_embedding=not on_a_gpu), _rooms(slots)
    try:
        split = split_layers(sizes, rooms, least)
    except Refused as refusal:
        found = (f._replace(remedy=_SMALLER) if "does not fit" in f.message else f for f in refusal.findings)
        raise Refused(*found) from None
    stages = tuple(
        Stage(site.name, device.name if device else CPU, layers, weights)
        for (site, device), layers, weights in zip(slots, split.layers, split.weights, strict=True)
    )
    context = min(longest, serve.max_context or longest, split.cache_tokens)
    return GgufPlacement(stages, context, min(split.cache_tokens, context * serve.max_batch))


def devices_of(site: Site, build: Build) -> tuple[Device, ...]:
    return () if stated_gpus(site.host) == 0 else build.devices


def measure(gguf: Gguf, *, with_embedding: bool) -> Sizes:
    """The embedding stays in the first host's own memory, and so takes no room if that host has a GPU."""
    count, tensors = gguf.number("block_count"), gguf.tensors
    if gguf.is_adapter or not 0 < count <= _MAX_LAYERS:
        what = "an adapter" if gguf.is_adapter else "no language model"
        raise Refused(Finding(f"{gguf.files[0].name} is {what}", "set `model` to the model's own file"))
    parts: Counter[int | str] = Counter()
    for name, size in tensors.items():
        layer = re.match(r"blk\.(\d{1,4})\.", name)
        parts[int(layer[1]) if layer else "head" if name.startswith("output") else "embedding"] += size
    heads = gguf.number("attention.head_count")
    width = gguf.number("embedding_length") // max(heads, 1)
    key, value = (gguf.number(f"attention.{kind}_length") or width for kind in ("key", "value"))
    return Sizes(
        layers=tuple(parts[layer] for layer in range(count)),
        embedding=parts["embedding"] if with_embedding else 0,
        head=parts["head"] + (0 if "output.weight" in tensors else tensors.get("token_embd.weight", 0)),
        shared=0,
        cache=2 * (gguf.number("attention.head_count_kv") or heads) * (key + value),  # in float16
    )


def split_arguments(placement: GgufPlacement, first: str) -> tuple[str, ...]:
    """Says the placement to llama-server, whose `--rpc` must list the workers in the order of their stages."""
    offloaded = [stage for stage in placement.stages if (stage.host, stage.device) != (first, CPU)]
    if not offloaded:
        return ("--device", "none", "--n-gpu-layers", "0")
    names = [stage.device if stage.host == first else f"RPC{index}" for index, stage in enumerate(offloaded)]
    counts = [len(stage.layers) for stage in offloaded]
    counts[-1] += 1  # llama.cpp counts the head as a layer
    return (
        *("--device", ",".join(names), "--split-mode", "layer"),
        *("--n-gpu-layers", str(sum(counts)), "--tensor-split", ",".join(map(str, counts))),
    )


def _rooms(slots: Sequence[tuple[Site, Device | None]]) -> list[Room]:
    pools = [(site.survey.identity.machine, device and device.name) for site, device in slots]
    users, rooms = Counter(pools), list[Room]()
    for (site, device), pool in zip(slots, pools, strict=True):
        own, index = sum(other is site for other, _ in slots), sum(room.host == site.name for room in rooms)
        layers = None if site.host.layers is None else even_share(site.host.layers, own, index)
        rooms.append(Room(site.name, _free_memory(site, device) // users[pool], layers))
    return rooms


def _free_memory(site: Site, device: Device | None) -> int:
    memory = site.survey.memory
    if device is None:
        return memory.available
    if site.survey.identity.family == "darwin":  # Metal reports its limit, whatever other programs hold
        return min(device.total, memory.available)
    # The survey's figure includes what a run that is to be replaced will give back.
    surveyed = {f"CUDA{index}": gpu.memory for index, gpu in enumerate(gpus_of(site.host, site.survey.gpus))}
    return known.available if (known := surveyed.get(device.name)) and known.total else device.free
