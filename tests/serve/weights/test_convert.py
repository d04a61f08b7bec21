import json

import numpy as np
import pytest

from launcher.contract.checkpoint import read_checkpoint
from launcher.contract.errors import Refused
from launcher.serve.architectures import MLX, TORCH, TORCH_UNPACKED, check_supported
from launcher.serve.weights.lora import read_lora
from launcher.serve.weights.recipe import Recipe, converted, packings
from tests.support.models import (
    LAYERS,
    mlx_logits,
    pipeline,
    some_and_all,
    tiny_model,
    torch_logits,
    typical_error,
    worst_error,
)
from tests.support.needs import need_module

need_module("mlx_lm")

import mlx.core as mx  # noqa: E402
import torch  # noqa: E402
from huggingface_hub import constants  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

from launcher.serve.adapters import torch_kernels  # noqa: E402
from launcher.serve.weights.convert import convert  # noqa: E402

MIXED = (("torch", 2), ("mlx", 1), ("torch", 2))
TARGET = "model.layers.1.self_attn.v_proj"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


def run(folder, recipe, layers=range(LAYERS)):
    return convert(str(folder), read_checkpoint(str(folder)), recipe, layers, lambda done, total: None)


def unpacked(folder):
    """Reads all tensors, and has MLX itself unpack the packed ones."""
    tensors = {name: array for file in folder.glob("model*.safetensors") for name, array in mx.load(str(file)).items()}
    for stem, (bits, group_size) in packings(read_checkpoint(str(folder))).items():
        scales, biases = (tensors.pop(f"{stem}.{part}").astype(mx.float32) for part in ("scales", "biases"))
        tensors[f"{stem}.weight"] = mx.dequantize(tensors[f"{stem}.weight"], scales, biases, group_size, bits)
    return {name: torch.tensor(np.array(array.astype(mx.float32))) for name, array in tensors.items()}


def logits_with(model, folder, tensors):
    save_file({**load_file(folder / "model.safetensors"), **tensors}, folder / "model.safetensors", {"format": "pt"})
    return torch_logits(type(model).from_pretrained(folder))


USUAL = [("llama", "int4"), ("qwen2", "int8"), ("mixtral", "int4"), ("gemma3_text", "int8")]


@pytest.mark.parametrize(("architecture", "kind"), some_and_all(TORCH - TORCH_UNPACKED, USUAL, "int4"))
def test_quantised_stages_give_the_logits_of_the_rounded_weights(architecture, kind, tmp_path, caplog):
    model = tiny_model(architecture, tmp_path / "plain", sliding_window=24)
    folder = run(tmp_path / "plain", Recipe(kind))
    check_supported(read_checkpoint(str(folder)), ["torch"])
    rounded, original = unpacked(folder), load_file(tmp_path / "plain/model.safetensors")
    errors = [float((rounded[name] - original[name]).norm() / original[name].norm()) for name in rounded]
    assert 0 < max(errors) < (0.12 if kind == "int4" else 0.01)
    stages = MIXED if architecture in MLX - {"gemma3"} else (("torch", 2), ("torch", 3))
    assert typical_error(pipeline(folder, *stages), logits_with(model, tmp_path / "plain", rounded)) < 0.25
    assert not caplog.text


def test_four_bits_take_under_a_third_of_the_memory_of_sixteen(tmp_path):
    tiny_model("llama", tmp_path / "plain", hidden_size=128, intermediate_size=512).bfloat16().save_pretrained(
        tmp_path / "plain"
    )
    packed, plain = (
        pipeline(one, ("torch", 5), dtype="bfloat16")[0]
        for one in (run(tmp_path / "plain", Recipe("int4")), tmp_path / "plain")
    )
    assert 0.25 < packed.memory / plain.memory < 0.3


def test_a_kernel_that_fails_is_replaced_by_unpacking(tmp_path, monkeypatch, caplog):
    def refuse(*arguments):
        raise RuntimeError("this card is too old")

    monkeypatch.setattr(torch, "_weight_int4pack_mm_for_cpu", refuse)
    model = tiny_model("llama", tmp_path / "plain")
    folder = run(tmp_path / "plain", Recipe("int4"))
    assert worst_error(pipeline(folder, ("torch", 5)), logits_with(model, tmp_path / "plain", unpacked(folder))) < 3e-4
    assert caplog.text.count("this card is too old") == 1


@pytest.mark.parametrize("bits", [4, 8])
def test_unpacking_the_kernels_layout_for_a_prompt_gives_the_matrix(bits, monkeypatch, caplog):
    monkeypatch.setattr(torch_kernels, "_INT4_UNPACKS_FROM", {"cpu": 3})  # as on a GPU
    monkeypatch.setattr(torch_kernels, "_ROWS_AT_ONCE", 128)
    data, scales = torch.randint(256, (200, 16 * bits), dtype=torch.uint8), torch.rand(200, 2) + 0.5
    weight, inputs = torch_kernels.Packed(data, scales, -scales * 2**bits / 3, bits), torch.randn(5, 128)
    found, expected = torch_kernels.choose_kernel(weight).multiply(inputs), inputs @ weight.matrix().T
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert not caplog.text


@pytest.mark.parametrize("in_integers", sorted({False, torch_kernels._multiplies_bytes()}))
@pytest.mark.parametrize("tokens", [2, 3, 5, 70])
def test_eight_bits_by_row_give_the_matrix_whatever_the_size_of_the_inputs(in_integers, tokens, monkeypatch, caplog):
    monkeypatch.setattr(torch_kernels, "_multiplies_bytes", lambda: in_integers)
    torch.manual_seed(tokens)
    data, scales = torch.randint(256, (200, 160), dtype=torch.uint8), (torch.rand(200, 1) + 0.5).expand(-1, 5)
    data[0], data[1] = 0, 255
    weight = torch_kernels.Packed(data, scales, -128 * scales, 8)
    inputs = torch.randn(tokens, 160) * torch.logspace(-6, 6, tokens)[:, None]
    inputs[0] = 0
    inputs[1, 7] *= 1000
    inputs[2:3] = 1  # with the first two rows, the largest products
    found, expected = torch_kernels.choose_kernel(weight).multiply(inputs), inputs @ weight.matrix().T
    assert ((found - expected).norm(dim=1) <= (2e-3 if in_integers else 1e-2) * expected.norm(dim=1)).all()
    assert not caplog.text


def test_a_stage_converts_only_its_own_layers_and_a_plan_knows_the_result(tmp_path):
    tiny_model("llama", tmp_path / "plain")
    folder = run(tmp_path / "plain", Recipe("int8"), range(2, 3))
    assert sorted(file.name for file in folder.glob("model-*")) == [
        "model-layer-002.safetensors",
        "model-shared.safetensors",
    ]
    planned = converted(read_checkpoint(str(tmp_path / "plain")), Recipe("int8"))
    assert sorted(one[:4] for one in planned.tensors) == sorted(one[:4] for one in read_checkpoint(str(folder)).tensors)
    with pytest.raises(Refused, match="quantised already"):
        converted(planned, Recipe("int4"))


def words(integers, order):
    """Packs eight integers of the last dimension into each int32."""
    eights = integers.unflatten(-1, (-1, 8))[..., order]
    return (eights << torch.arange(0, 32, 4)).sum(-1).to(torch.int32).contiguous()


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_awq_and_gptq_matrices_keep_their_values(method, tmp_path):
    folder = tmp_path / "model"
    tiny_model("llama", folder)
    tensors, integers, zeros = (
        load_file(folder / "model.safetensors"),
        torch.randint(16, (64, 32)),
        torch.randint(1, 16, (2, 32)),
    )
    scales, plain, interleaved = torch.rand(2, 32) / 20, list(range(8)), [0, 2, 4, 6, 1, 3, 5, 7]
    if method == "awq":
        parts = {"qweight": words(integers, interleaved), "qzeros": words(zeros, interleaved)}
    else:
        parts = {"qweight": words(integers.T, plain).T.contiguous(), "qzeros": words(zeros - 1, plain)}
        parts["g_idx"] = torch.arange(64, dtype=torch.int32) // 32
    del tensors[f"{TARGET}.weight"]
    save_file(
        tensors | {f"{TARGET}.{name}": part for name, part in {**parts, "scales": scales}.items()},
        folder / "model.safetensors",
    )
    config, settings = (
        json.loads((folder / "config.json").read_text()),
        {"quant_method": method, "bits": 4, "group_size": 32},
    )
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    result = run(folder, Recipe())
    expected = ((integers - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)).T
    assert torch.allclose(unpacked(result)[f"{TARGET}.weight"], expected, atol=1e-6)
    assert typical_error(pipeline(result, *MIXED), mlx_logits(result)) < 0.25
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": {**settings, "desc_act": True}}))
    with pytest.raises(Refused, match="desc_act"):
        run(folder, Recipe())


def lora(folder, target=TARGET, **settings):
    """Saves an adapter as PEFT does, and returns it with the change that it makes."""
    down, up = torch.randn(4, 64) / 8, torch.randn(32, 4) / 8
    folder.mkdir()
    factors = {
        f"base_model.model.{target}.lora_{letter}.weight": one for letter, one in zip("AB", (down, up), strict=True)
    }
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8, **settings}))
    return read_lora(str(folder)), up @ down


@pytest.mark.parametrize(
    ("settings", "scale"), [({}, 2), ({"use_rslora": True}, 4), ({"alpha_pattern": {"v_proj": 4}}, 1)]
)
def test_an_adapter_is_merged_for_both_engines(settings, scale, tmp_path):
    model = tiny_model("llama", tmp_path / "plain")
    adapter, change = lora(tmp_path / "lora", **settings)
    model.get_submodule(TARGET).weight.data += scale * change
    stages = pipeline(run(tmp_path / "plain", Recipe(lora=adapter)), ("mlx", 2), ("torch", 3))
    assert worst_error(stages, torch_logits(model)) < 3e-4


def test_an_adapter_on_a_four_bit_model_is_not_rounded_away(tmp_path):
    tiny_model("llama", tmp_path / "plain")
    base, (adapter, change) = run(tmp_path / "plain", Recipe("int4")), lora(tmp_path / "lora")
    merged = run(base, Recipe(lora=adapter))
    found = unpacked(merged)[f"{TARGET}.weight"] - unpacked(base)[f"{TARGET}.weight"]
    assert (found - 2 * change).norm() < 0.03 * (2 * change).norm()
    assert typical_error(pipeline(merged, *MIXED), mlx_logits(merged)) < 0.25


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "not a plain LoRA: it has use_dora"),
        ({"target": "model.layers.1.mlp.up_proj"}, "no such matrix of that size"),
        ({"lora_alpha": None}, "cannot read the adapter"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(settings, words, tmp_path):
    tiny_model("llama", tmp_path / "plain")
    with pytest.raises(Refused, match=words):
        run(tmp_path / "plain", Recipe(lora=lora(tmp_path / "lora", **settings)[0]))
