"""Tiny random language models, and a pipeline of adapters in one process."""

import numpy as np
import pytest

from launcher.contract.checkpoint import read_checkpoint
from launcher.contract.errors import Refused
from launcher.serve.adapters import load_adapter
from launcher.serve.download import download
from launcher.serve.step import Layout, Row
from tests.support.needs import need, need_full_suite, need_module

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 5
VOCABULARY = 320
LAYOUT = Layout(blocks=24, block_size=4, context=24, max_batch=4)
# Of the four texts, one has its blocks in one piece, and the others have them scattered.
_TABLES = [[9, 3, 20, 5, 1, 13], [6, 7, 8], [23, 2, 11, 4, 0], [15, 14]]

_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # With the default of 0.02 attention is nearly uniform, and a wrong mask or position would hardly show.
    "initializer_range": 0.15,
}
_IF_PRESENT = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "sliding_window": 6,
    "use_sliding_window": True,
    "max_window_layers": 2,
}
_WINDOWS = {"sliding_window": 6, "layer_types": [*["sliding_attention", "full_attention"] * 2, "sliding_attention"]}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "head_dim": 8,
}
_LINEAR = {
    "layer_types": [*["linear_attention", "full_attention"] * 2, "linear_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_QUIRKS = {
    "cohere2": {**_WINDOWS, "sliding_window_pattern": 2},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "exaone4": {**_WINDOWS, "sliding_window_pattern": "LG"},
    "gemma2": {**_WINDOWS, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma3_text": {**_WINDOWS, "sliding_window_pattern": 2},
    "gpt_oss": _WINDOWS,
    "gptj": {"rotary_dim": 8},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "lfm2": {"layer_types": [*["conv", "full_attention"] * 2, "conv"], "block_ff_dim": 64},
    "llama": {"rope_parameters": _LLAMA3},
    "olmo3": _WINDOWS,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.15},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": _LINEAR,
    "qwen3_moe": {"head_dim": 16},
    "qwen3_next": _LINEAR,
}
# These wrap a language model and a vision tower.
_WRAPPERS = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": LAYERS, "depth": LAYERS}


def real_model():
    """Returns its folder in the hub's cache, which is filled the first time."""
    need_full_suite(f"the model {REAL_MODEL}")
    try:
        return download(REAL_MODEL)
    except Refused as error:
        need(False, f"the model {REAL_MODEL} ({error})")


def tiny_model(architecture, folder, **settings):
    """Saves the model in `folder`, and returns it."""
    need_module("transformers")
    import torch
    import transformers

    torch.set_num_threads(1)  # more would spin while they wait for cores that other tests hold
    transformers.logging.disable_progress_bar()
    text = _WRAPPERS.get(architecture, architecture)
    defaults = transformers.AutoConfig.for_model(text).to_dict()
    present = {key: value for key, value in _IF_PRESENT.items() if key in defaults}
    settings = {**_SMALL, **present, **_QUIRKS.get(text, {}), **settings}
    maker = transformers.AutoModelForCausalLM
    if text != architecture:
        settings = {"text_config": settings, "vision_config": {**_VISION, "num_attention_heads": 2, "num_heads": 2}}
        maker = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = maker.from_config(transformers.AutoConfig.for_model(architecture, **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start out all alike, which would hide a mix-up
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder, save_original_format=architecture != "qwen3_5_moe")  # published with fused experts
    return model


def add_tokenizer(folder, *, chat=True):
    """One token per byte, so that a random model splits characters all the time."""
    import tokenizers
    import transformers

    special = ["<pad>", "<s>", "</s>"]
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"Ġw{number}" for number in range(VOCABULARY - len(pieces))]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    if chat:
        tokenizer.chat_template = (
            "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
            "{{ raise_exception('the system message must come first') }}{% endif %}"
            "<s>{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
        )
    tokenizer.save_pretrained(folder)
    return tokenizer


def texts():
    random = np.random.default_rng(0)
    return [random.integers(3, VOCABULARY, length).tolist() for length in (24, 9, 17, 6)]


# Steps of (text, start, end): prompts in chunks, beside answers that join, regroup and leave.
_STEPS = [
    [(0, 0, 9), (1, 0, 3)],
    [(1, 3, 4), (0, 9, 18), (3, 0, 1)],
    [(0, 18, 19), (1, 4, 5), (3, 1, 2), (2, 0, 12)],
    [(0, 19, 20), (1, 5, 6), (2, 12, 13), (3, 2, 3)],
    [(0, 20, 21), (1, 6, 7), (2, 13, 14), (3, 3, 4)],
    [(2, 14, 15), (0, 21, 22)],
    [(1, 7, 8)],
    [(3, 4, 5), (1, 8, 9), (2, 15, 16)],
    [(0, 22, 23), (2, 16, 17), (3, 5, 6)],
    [(0, 23, 24)],
]


def pipeline(folder, *stages, dtype="float32", layout=LAYOUT):
    """`stages` are pairs of an engine and a number of layers."""
    checkpoint, adapters, start = read_checkpoint(str(folder)), [], 0
    for engine, count in stages:
        adapters.append(load_adapter(engine, str(folder), checkpoint, range(start, start + count), dtype, "cpu"))
        start += count
        if layout:
            adapters[-1].reserve(layout)
    return adapters


def some_and_all(architectures, usual, *rest):
    """Parameters for a test: the usual ones, and the other architectures only with `-m long`."""
    others = sorted(set(architectures) - {first for first, *_ in usual})
    return [*usual, *(pytest.param(other, *rest, marks=pytest.mark.long) for other in others)]


def worst_error(adapters, expected):
    return np.max(_errors(adapters, expected))


def typical_error(adapters, expected):
    """For 16-bit kernels, whose rounding now and then sends a token to another expert. A wrong weight gives over 1."""
    return np.median(_errors(adapters, expected))


def _errors(adapters, expected):
    """Feeds `texts()` through, and compares with the whole model's logits for each, relative to their spread."""
    tokens, errors = texts(), []
    for step in _STEPS:
        asking = [(text, end) for text, start, end in step if (text, end) != (0, 9)]
        rows = [Row(t, a, tokens[t][a:b], 1 if (t, b) in asking else 0, _TABLES[t]) for t, a, b in step]
        output = None
        for adapter in adapters:
            output = adapter.run(rows, output)
        for logits, (text, end) in zip(output, asking, strict=True):
            errors.append(np.abs(logits - expected[text][end - 1]).max() / expected[text][end - 1].std())
            if end == len(tokens[text]):
                for adapter in adapters:
                    adapter.release(text)
    return errors


def torch_logits(model):
    import torch

    with torch.no_grad():
        return [model(input_ids=torch.tensor([text])).logits[0].float().numpy() for text in texts()]


def mlx_logits(folder):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    from launcher.serve.adapters.mlx import _older_names

    model, _ = load_model(folder, model_config=_older_names(read_checkpoint(str(folder)).config))
    return [np.array(model(mx.array([text]))[0].astype(mx.float32)) for text in texts()]
