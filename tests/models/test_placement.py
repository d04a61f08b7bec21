from types import SimpleNamespace
from typing import NamedTuple

import pytest

from launcher.config.model import Host, Serve
from launcher.contract.checkpoint import Checkpoint, Tensor
from launcher.contract.errors import Refused
from launcher.contract.facts import Gpu, Memory, Python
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
    python: Python | None = None
    metal_limit: int | None = None
    amd_gpus: tuple = ()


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


def test_a_mac_is_planned_within_metals_limit():
    capped = facts("1", 14, family="darwin")._replace(metal_limit=6 * GB)
    assert placed(capped, facts("2", 10, family="darwin")).split == (4, 8)
    with pytest.raises(Refused, match=r"a would need .* has 6\.0 GB within Metal's limit, .*iogpu\.wired_limit_mb"):
        placed(capped, facts("2", 6, family="darwin"))


def test_a_gpu_that_reports_no_memory_has_the_systems():
    spark = facts("1", 10)._replace(gpus=(Gpu(0, "NVIDIA GB10", Memory(0, 0)),))
    placement = placed(spark, facts("2", 6))
    assert (placement.split, placement.shares["a"].device) == ((8, 4), "cuda")


def test_a_torch_for_rocm_is_planned_within_the_fullest_amd_gpu():
    rocm = Python("python", "3.12.0", {"torch": "2.13.0"}, "hip 7.2")
    box = facts("1", 14)._replace(python=rocm, amd_gpus=(Memory(24 * GB, 20 * GB), Memory(8 * GB, 6 * GB)))
    with pytest.raises(Refused, match=r"a would need .* has 6\.0 GB"):
        placed(box, facts("2", 6))
    assert placed(box, facts("2", 6), settings=({"devices": ()}, {})).split[0] > 6
    assert placed(box._replace(python=rocm._replace(torch_build="cpu")), facts("2", 6)).split[0] > 6


def test_a_torch_without_cuda_is_not_given_the_gpus_memory():
    python = Python("python.exe", "3.12.0", {"torch": "2.13.0"}, "cpu")
    box = facts("1", 4, gpus=[24], family="windows")._replace(python=python)
    with pytest.raises(Refused, match=r"has 4\.0 GB"):
        placed(box, facts("2", 4))


@pytest.mark.parametrize(
    ("about", "settings", "device"),
    [
        ({"gpus": [20]}, {}, "cuda"),
        ({"gpus": [20]}, {"procs": 1}, "cuda"),
        ({"gpus": [20]}, {"devices": ()}, "auto"),
        ({"gpus": [20]}, {"engine": "mlx"}, "auto"),
        ({}, {"devices": (0,)}, "cuda"),
        ({}, {}, "auto"),
        ({"family": "darwin"}, {}, "gpu"),
        ({"family": "darwin"}, {"engine": "torch"}, "mps"),
        ({"family": "darwin"}, {"devices": ()}, "cpu"),
    ],
)
def test_a_stage_is_told_which_device_it_was_planned_on(about, settings, device):
    assert placed(facts("1", 10, **about), facts("2", 10), settings=(settings, {})).shares["a"].device == device


def measured(a, b, free=(40, 40), metal_limit=None):
    hosts, surveys = (
        [Host(name, name) for name in "ab"],
        {"a": facts("1", free[0])._replace(metal_limit=metal_limit), "b": facts("2", free[1])},
    )
    return place(MODEL, Serve("m"), hosts, surveys, {"a": 1, "b": 1}, {"a": [a], "b": [b]})


def test_layers_follow_measured_speed_and_a_host_that_only_slows_the_answer_is_named():
    placement = measured(300 * GB, 100 * GB)
    assert placement.split == (9, 3)
    assert placement.speed == pytest.approx(1 / (9 / 300 + 3 / 100 + 0.002))
    assert placement.faster == (("a",), pytest.approx(300 / 12))


def test_hosts_of_nearly_equal_speed_get_equal_shares():
    placement = measured(100 * GB, 80 * GB, free=(15, 40))
    assert (placement.split, placement.faster) == ((6, 6), None)


def test_a_fast_device_takes_no_more_than_its_own_limit_allows():
    placement = measured(900 * GB, 100 * GB, metal_limit=5 * GB)
    assert (placement.split, placement.faster) == ((3, 9), None)
    assert placement.context >= 32_768
