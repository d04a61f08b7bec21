import json

import pytest

from launcher.contract.checkpoint import read_checkpoint
from launcher.contract.errors import Refused
from launcher.serve.adapters import load_adapter
from launcher.serve.architectures import TORCH, TORCH_FUSED
from launcher.serve.step import Row, Step
from tests.support.models import pipeline, texts, tiny_model, torch_logits, worst_error
from tests.support.needs import need_module

need_module("transformers")


@pytest.mark.parametrize("architecture", sorted(TORCH))
def test_uneven_stages_give_the_whole_models_logits(architecture, tmp_path):
    expected = torch_logits(tiny_model(architecture, tmp_path))
    assert worst_error(pipeline(tmp_path, ("torch", 1), ("torch", 3), ("torch", 1)), expected) < 3e-4
    assert worst_error(pipeline(tmp_path, ("torch", 3), ("torch", 2)), expected) < 3e-4


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "falcon"])
def test_one_stage_runs_the_whole_model(architecture, tmp_path):
    expected = torch_logits(tiny_model(architecture, tmp_path))
    assert worst_error(pipeline(tmp_path, ("torch", 5)), expected) < 3e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["qwen3", "falcon"])
def test_half_precision_stays_near_float32(architecture, dtype, tmp_path):
    expected = torch_logits(tiny_model(architecture, tmp_path))
    assert 1e-4 < worst_error(pipeline(tmp_path, ("torch", 2), ("torch", 2), ("torch", 1), dtype=dtype), expected) < 0.5


def test_a_stage_holds_only_its_own_weights(tmp_path):
    whole = tiny_model("falcon", tmp_path)
    _, middle, _ = pipeline(tmp_path, ("torch", 1), ("torch", 3), ("torch", 1))
    wanted = ("transformer.h.1.", "transformer.h.2.", "transformer.h.3.", "transformer.ln_f.")
    assert set(middle._model.state_dict()) == {name for name in whole.state_dict() if name.startswith(wanted)}


def test_a_missing_weight_is_refused_and_not_made_up(tmp_path):
    tiny_model("llama", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "attention_bias": True}))
    with pytest.raises(Refused, match=r"lack 8 of its weights, such as model\.layers\.0"):
        pipeline(tmp_path, ("torch", 2))


@pytest.mark.parametrize("architecture", sorted(TORCH_FUSED))
def test_llamas_kind_runs_as_fused_layers_also_with_biases(architecture, tmp_path):
    expected = torch_logits(tiny_model(architecture, tmp_path, attention_bias=True, mlp_bias=True))
    (adapter,) = pipeline(tmp_path, ("torch", 5))
    assert [type(layer).__name__ for layer in adapter._model.model.layers] == ["FusedLayer"] * 5
    assert worst_error([adapter], expected) < 3e-4


def test_a_released_sequence_leaves_no_cache_on_the_general_path(tmp_path):
    tiny_model("falcon", tmp_path)
    (adapter,) = pipeline(tmp_path, ("torch", 5))
    adapter.run([Row(7, 0, texts()[0], 1), Row(8, 0, texts()[1])], None)
    adapter.release(7)
    adapter.release(99)
    assert list(adapter._runner._caches) == [8]


@pytest.mark.parametrize(("dtype", "width"), [("float32", 4), ("bfloat16", 2), ("float16", 2)])
def test_hidden_states_travel_in_their_own_type(dtype, width, tmp_path):
    tiny_model("llama", tmp_path)
    (first,) = pipeline(tmp_path, ("torch", 2), dtype=dtype)
    hidden = first.run([Row(0, 0, [5, 6, 7], 1, [0])], None)
    assert hidden.nbytes == 3 * 64 * width
    assert (Step.decode(Step([], hidden=hidden).encode()).hidden == hidden).all()


@pytest.mark.parametrize(("engine", "device"), [("torch", "cuda"), ("torch", "mps"), ("mlx", "gpu")])
def test_a_stage_that_was_planned_on_a_gpu_does_not_fall_back_to_the_cpu(engine, device, tmp_path, monkeypatch):
    need_module(engine)
    for question in ("torch.cuda", "torch.backends.mps") if engine == "torch" else ("mlx.core.metal",):
        monkeypatch.setattr(f"{question}.is_available", lambda: False)
    tiny_model("llama", tmp_path)
    with pytest.raises(Refused, match="planned on a GPU"):
        load_adapter(engine, str(tmp_path), read_checkpoint(str(tmp_path)), range(5), "float32", device)
