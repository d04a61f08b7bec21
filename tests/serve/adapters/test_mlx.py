import gc
import json

import pytest

from launcher.contract.errors import Refused
from launcher.serve.architectures import MLX, MLX_NAMES_KEPT, MLX_WINDOWED
from tests.support.models import (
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


@pytest.mark.parametrize("architecture", sorted(MLX))
def test_uneven_and_mixed_stages_give_the_logits_of_transformers(architecture, tmp_path):
    settings = {} if architecture in MLX_WINDOWED else {"sliding_window": 24}
    if architecture == "gemma3":
        settings["vocab_size"] = 262208  # mlx-lm assumes it
    expected = torch_logits(tiny_model(architecture, tmp_path, **settings))
    assert worst_error(pipeline(tmp_path, ("mlx", 1), ("mlx", 3), ("mlx", 1)), expected) < 3e-4
    assert worst_error(pipeline(tmp_path, ("torch", 1), ("mlx", 2), ("torch", 2)), expected) < 3e-4


@pytest.mark.parametrize(("architecture", "bits"), [("llama", 4), ("qwen2", 8), ("qwen3_moe", 4), ("gemma3_text", 4)])
def test_a_quantised_model_split_gives_what_it_gives_whole(architecture, bits, tmp_path):
    folder = quantised(architecture, bits, tmp_path)
    assert worst_error(pipeline(folder, ("mlx", 2), ("mlx", 1), ("mlx", 2)), mlx_logits(folder)) < 3e-4


def test_no_weight_is_left_to_be_read_during_a_step(tmp_path):
    expected = torch_logits(tiny_model("llama", tmp_path))
    stages = pipeline(tmp_path, ("mlx", 2), ("mlx", 3))
    for path in tmp_path.rglob("*.safetensors"):
        with open(path, "r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert worst_error(stages, expected) < 3e-4


def test_a_stage_computes_with_nothing_but_its_own_weights(tmp_path):
    import mlx.core as mx

    def held():
        gc.collect()  # or the models of earlier tests may go between the two readings
        mx.synchronize()
        return mx.get_active_memory()

    whole = tiny_model("llama", tmp_path, vocab_size=20000, intermediate_size=4096)
    expected, before = torch_logits(whole), held()
    stages = pipeline(tmp_path, ("torch", 2), ("mlx", 1), ("torch", 2))
    assert worst_error(stages, expected) < 3e-4
    layer = sum(parameter.nbytes for parameter in whole.model.layers[2].parameters())
    assert layer <= held() - before < 1.2 * layer


def test_bfloat16_crosses_between_engines(tmp_path):
    expected = torch_logits(tiny_model("qwen3", tmp_path, use_sliding_window=False))
    assert (
        1e-4 < worst_error(pipeline(tmp_path, ("mlx", 2), ("torch", 2), ("mlx", 1), dtype="bfloat16"), expected) < 0.5
    )


def test_a_missing_weight_is_refused_and_not_made_up(tmp_path):
    tiny_model("llama", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "attention_bias": True}))
    with pytest.raises(Refused, match="Missing"):
        pipeline(tmp_path, ("mlx", 2))


@pytest.mark.parametrize(
    ("architecture", "bits"), some_and_all(MLX_NAMES_KEPT, [("llama", 4), ("qwen2", 8), ("qwen3_moe", 4)], 4)
)
def test_torch_stages_run_a_model_that_mlx_has_quantised(architecture, bits, tmp_path, caplog):
    folder = quantised(architecture, bits, tmp_path)
    assert typical_error(pipeline(folder, ("torch", 2), ("mlx", 1), ("torch", 2)), mlx_logits(folder)) < 0.25
    assert not caplog.text


def quantised(architecture, bits, tmp_path):
    from mlx_lm import utils

    from launcher.serve.adapters.mlx import _older_names

    vocabulary = {"vocab_size": 262208} if architecture == "gemma3" else {}
    tiny_model(
        architecture,
        tmp_path / "plain",
        **({} if architecture in MLX_WINDOWED else {"sliding_window": 24}),
        **vocabulary,
    )
    settings = _older_names(json.loads((tmp_path / "plain/config.json").read_text()))
    model, config = utils.quantize_model(*utils.load_model(tmp_path / "plain", model_config=settings), 32, bits)
    utils.save_model(tmp_path / "quantised", model)
    utils.save_config(config, tmp_path / "quantised/config.json")
    return tmp_path / "quantised"
