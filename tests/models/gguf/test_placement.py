import pytest

from launcher.config.model import Serve
from launcher.contract.errors import Refused
from launcher.contract.facts import Memory
from launcher.contract.gguf import Gguf, GgufFile
from launcher.contract.llama import Build, devices_in
from launcher.models.gguf.placement import measure, place, split_arguments
from tests.support.sites import site

GB = 10**9
NUMBERS = {"block_count": 20, "context_length": 8192, "embedding_length": 4096, "attention.head_count": 32}
SETTINGS = {
    "general.architecture": "x",
    "x.attention.head_count_kv": [0, 8],
    **{f"x.{k}": v for k, v in NUMBERS.items()},
}
TENSORS = {"token_embd.weight": GB // 2, **{f"blk.{layer}.w": GB // 2 for layer in range(20)}}
MODEL = Gguf((GgufFile("m.gguf", 0, SETTINGS, TENSORS),))
TWO_GPUS = """Available devices:
  CUDA0: NVIDIA GeForce RTX 3060 (12000 MiB, 11000 MiB free)
  CUDA1: NVIDIA GeForce RTX 3060 (12000 MiB, 11000 MiB free)
  Vulkan0: NVIDIA GeForce RTX 3060 (12000 MiB, 11000 MiB free)
  BLAS: OpenBLAS (0 MiB, 0 MiB free)
"""


def placed(*sites, gpus="", model=MODEL):
    builds = {each.name: Build("s", "w", "1", (), devices_in(TWO_GPUS * (each.name in gpus))) for each in sites}
    return place(model, Serve("m.gguf", max_batch=4), sites, builds)


def arguments(placement):
    words = split_arguments(placement, "a")
    options = dict(zip(words[::2], words[1::2], strict=True))
    return options["--device"], options["--n-gpu-layers"], options.get("--tensor-split")


def with_memory(name, number, free):
    return site(name, number, facts={"memory": Memory(64 * GB, free * GB)})


def test_sizes_come_from_the_header_and_a_tied_head_counts_again():
    sizes = measure(MODEL, with_embedding=True)
    assert (sum(sizes.layers), sizes.embedding, sizes.head, sizes.cache) == (10 * GB, GB // 2, GB // 2, 4096)


def test_layers_follow_free_memory():
    placement = placed(with_memory("a", 1, 6), with_memory("b", 2, 16))
    assert [stage.layers for stage in placement.stages] == [range(5), range(5, 20)]
    assert arguments(placement) == ("RPC0", "16", "16")
    assert (placement.context, placement.cache_tokens) == (8192, 4 * 8192)


def test_one_host_without_a_gpu_offloads_nothing():
    assert arguments(placed(with_memory("a", 1, 32))) == ("none", "0", None)
    assert (
        arguments(placed(site("a", 1, devices=(), facts={"memory": Memory(64 * GB, 32 * GB)}), gpus="a"))[0] == "none"
    )


def test_the_first_hosts_gpus_take_the_last_layers():
    placement = placed(site("a", 1, layers=9), site("b", 2, layers=8), site("c", 3), gpus="ab")
    assert [(stage.host, stage.device) for stage in placement.stages][1:4] == [
        ("b", "CUDA1"),
        ("c", "CPU"),
        ("a", "CUDA0"),
    ]
    assert arguments(placement) == ("RPC0,RPC1,RPC2,CUDA0,CUDA1", "21", "4,4,3,5,5")


def test_a_model_that_does_not_fit_is_refused_with_remedies_that_apply():
    with pytest.raises(Refused, match=r"does not fit, with 11.* GB of weights") as caught:
        placed(with_memory("a", 1, 4), with_memory("b", 2, 4))
    assert "dtype" not in str(caught.value)


def test_an_adapter_is_no_model():
    with pytest.raises(Refused, match="is an adapter"):
        placed(site("a", 1), model=Gguf((GgufFile("l.gguf", 0, {**SETTINGS, "general.type": "adapter"}, {}),)))
