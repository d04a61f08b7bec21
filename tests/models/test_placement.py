from types import SimpleNamespace
from typing import NamedTuple

import pytest

from launcher.config.model import Host, Serve
from launcher.contract.checkpoint import Checkpoint, Tensor
from launcher.contract.errors import Refused
from launcher.contract.facts import Gpu, Memory
from launcher.models.placement import place

GB = 10**9
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "hidden_size": 1024,
    "max_position_embeddings": 100_000,
}
MODEL = Checkpoint(CONFIG, tuple(Tensor(f"model.layers.{n}.w", "BF16", (GB // 2,), GB, "f") for n in range(12)))


class Facts(NamedTuple):
    """As much of a survey as placing reads."""

    identity: SimpleNamespace
    memory: Memory
    gpus: tuple
    python: None = None


def facts(machine, free, gpus=(), family="linux"):
    cards = tuple(
        Gpu(number, "card", Memory(80 * GB, size * GB), f"GPU-{number}abc") for number, size in enumerate(gpus)
    )
    return Facts(SimpleNamespace(machine=machine, family=family, arch="arm64"), Memory(16 * GB, free * GB), cards)


def placed(a, b, procs=(1, 1), settings=({}, {}), **serve):
    hosts = [Host(name, name, **own) for name, own in zip("ab", settings, strict=True)]
    return place(MODEL, Serve("m", **serve), hosts, {"a": a, "b": b}, dict(zip("ab", procs, strict=True)))


def test_two_macs_share_a_model_that_fits_neither():
    placement = placed(facts("1", 10, family="darwin"), facts("2", 6, family="darwin"))
    assert [(share.engine, share.layers) for share in placement.shares.values()] == [
        ("mlx", range(8)),
        ("mlx", range(8, 12)),
    ]
    assert placement.dtype == "bfloat16"
    assert 2048 < placement.context == placement.cache_tokens < 100_000


@pytest.mark.parametrize("serve", [{"dtype": "float32"}, {"max_context": 100_000}])
def test_a_wider_type_or_a_longer_context_must_fit_too(serve):
    with pytest.raises(Refused, match="does not fit"):
        placed(facts("1", 10), facts("2", 6), **serve)


def test_hosts_on_one_machine_share_its_memory():
    with pytest.raises(Refused, match=r"has 5\.0 GB"):
        placed(facts("1", 10), facts("1", 10))


@pytest.mark.parametrize(
    "choice",
    [{"devices": (1, 2)}, *({"env": {"CUDA_VISIBLE_DEVICES": names}} for names in ("1, 2", "GPU-1a,GPU-2abc"))],
)
def test_each_rank_counts_the_memory_of_its_own_gpu(choice):
    placement = placed(facts("1", 1, gpus=[80, 10, 20]), facts("2", 1, gpus=[30]), (2, 1), (choice, {}))
    assert placement.split == (2, 4, 6)
    assert placement.shares["a"].layers == range(6)


def test_set_layers_may_exceed_the_free_memory_but_not_the_whole():
    pinned = ({"layers": 9}, {"layers": 3})
    assert placed(facts("1", 4), facts("2", 4), settings=pinned).overdrawn
    assert placed(facts("1", 4, gpus=[4]), facts("2", 4, gpus=[4]), settings=pinned).overdrawn
    with pytest.raises(Refused, match=r"has 16\.0 GB"):
        placed(facts("1", 4), facts("2", 4), settings=pinned, dtype="float32")
