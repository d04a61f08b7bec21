import pytest

from launcher.contract.checkpoint import Checkpoint, Tensor
from launcher.contract.errors import Refused
from launcher.serve.architectures import MLX, TORCH, check_supported, longest_context
from tests.support.lab import CHECKOUT

LONGROPE = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 100}


def checkpoint(kind, **settings):
    config = {"model_type": kind, "num_hidden_layers": 1, "max_position_embeddings": 1000, **settings}
    return Checkpoint(config, (Tensor("model.layers.0.weight", "F32", (1,), 4, "model.safetensors"),))


@pytest.mark.parametrize(
    ("model", "engines", "words"),
    [
        (checkpoint("gemma3n_text"), ["torch"], "gemma3n_text model is not known to split"),  # layers share caches
        (checkpoint("t5"), ["torch"], "choose one of: bloom, cohere"),
        (checkpoint("opt"), ["torch", "mlx"], 'set engine = "torch"'),
        (checkpoint("qwen3_5", quantization={"bits": 4}), ["torch", "mlx"], 'set engine = "mlx" for every host'),
        (checkpoint("gpt2", quantization={"bits": 4}), ["torch"], "does not load a quantised gpt2"),
        (checkpoint("llama", quantization_config={"quant_method": "fp8"}), ["torch"], "quantised with fp8"),
        (checkpoint("llama", quantization_config={"quant_method": "fp8"}), ["mlx"], "quantised with fp8"),
        (checkpoint("phi3", **LONGROPE), ["torch", "mlx"], "one engine"),
        (checkpoint("llama", num_hidden_layers=2), ["torch"], "the same layers"),
    ],
)
def test_what_might_be_answered_wrongly_is_refused(model, engines, words):
    with pytest.raises(Refused, match=words):
        check_supported(model, engines)


@pytest.mark.parametrize(
    ("model", "engine", "expected"),
    [
        (checkpoint("mistral", sliding_window=50), "torch", 1000),
        (checkpoint("mistral", sliding_window=50), "mlx", 50),
        (checkpoint("gemma3_text", sliding_window=50), "mlx", 1000),
        (checkpoint("qwen2", sliding_window=50, use_sliding_window=False), "mlx", 1000),
        (checkpoint("phi3", **LONGROPE), "torch", 100),
        (checkpoint("gemma3", max_position_embeddings=None), "torch", 131_072),
    ],
)
def test_the_context_ends_where_an_engine_stops_being_exact(model, engine, expected):
    assert longest_context(model, [engine]) == expected


def test_the_manual_lists_the_architectures():
    manual = (CHECKOUT / "docs/serving.md").read_text()
    assert f"| torch and MLX | {', '.join(sorted(MLX & TORCH))} |" in manual
    assert f"| torch | {', '.join(sorted(TORCH - MLX))} |" in manual
