"""Which models may be split. The controller imports this too, so it needs only the standard library.

A wrong cut gives plausible nonsense and no error, so a model type is listed only if the tests show that its stages
give the logits of the whole model in transformers.
"""

from collections.abc import Collection

from launcher.contract.checkpoint import Checkpoint, layer_part
from launcher.contract.errors import Finding, Refused

# Attention is the only thing in these that looks across tokens, so all sequences of a step can run as one.
TORCH_BATCHED = frozenset(
    """
    cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 exaone4 gemma gemma2 gemma3 gemma3_text glm glm4 glm4_moe gpt2
    gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe llama mistral mixtral olmo olmo2 olmo3 olmoe opt phi phi3 qwen2
    qwen2_moe qwen3 qwen3_moe seed_oss smollm3 starcoder2
    """.split()  # noqa: SIM905
)
TORCH = TORCH_BATCHED | frozenset(
    "bloom falcon lfm2 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next stablelm".split()  # noqa: SIM905
)
MLX_BATCHED = frozenset(
    """
    cohere cohere2 deepseek_v3 ernie4_5 gemma3 gemma3_text glm4 granite granitemoe llama mistral mixtral olmo2 olmo3
    olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next seed_oss smollm3 stablelm
    """.split()  # noqa: SIM905
)
MLX = MLX_BATCHED | {"gemma2"}
# mlx-lm ignores the other models' sliding windows, which is right only for texts that fit into one window.
MLX_WINDOWED = frozenset({"cohere2", "gemma3", "gemma3_text", "olmo3"})

SPLITTABLE = {"torch": TORCH, "mlx": MLX}


def check_supported(checkpoint: Checkpoint, engines: Collection[str]) -> None:
    kind = checkpoint.architecture
    if "torch" in engines and checkpoint.setting("quantization"):
        raise Refused(Finding("the model is quantised for MLX", 'set engine = "mlx" for every host'))
    if "torch" in engines and checkpoint.setting("quantization_config"):
        raise Refused(Finding("the torch engine does not load quantised models", "choose the unquantised model"))
    for engine in sorted(engines):
        if kind not in SPLITTABLE[engine]:
            others = [f'set engine = "{other}", or ' for other, kinds in SPLITTABLE.items() if kind in kinds]
            remedy = f"{''.join(others)}choose one of: {', '.join(sorted(SPLITTABLE[engine]))}"
            raise Refused(Finding(f"a {kind} model is not known to split exactly with the {engine} engine", remedy))
    stored = {checkpoint.part_of(tensor.name) for tensor in checkpoint.tensors}
    if not checkpoint.layers or not stored.issuperset(map(layer_part, range(checkpoint.layers))):
        raise Refused(Finding("the model's config.json and its weights do not describe the same layers"))
    if len(set(engines)) > 1 and _rope_type(checkpoint) == "longrope":
        raise Refused(Finding("torch and MLX encode this model's positions differently", "use one engine on all hosts"))


def longest_context(checkpoint: Checkpoint, engines: Collection[str]) -> int:
    """The most tokens for which these engines are exact."""
    unstated = 131_072 if checkpoint.architecture == "gemma3" else 2048  # what transformers assumes
    limits = [checkpoint.setting("max_position_embeddings", "n_positions", "seq_length") or unstated]
    if "torch" in engines and _rope_type(checkpoint) == "longrope":
        # Beyond this, transformers encodes all positions anew, which voids every cache.
        key = "original_max_position_embeddings"
        limits.append(checkpoint.setting(key) or checkpoint.setting("rope_parameters", "rope_scaling").get(key))
    windowed = checkpoint.setting("use_sliding_window") is not False
    if "mlx" in engines and windowed and checkpoint.architecture in MLX - MLX_WINDOWED:
        limits.append(checkpoint.setting("sliding_window"))
    return int(min(limit for limit in limits if limit))


def _rope_type(checkpoint: Checkpoint) -> str | None:
    rope = checkpoint.setting("rope_parameters", "rope_scaling") or {}
    kind: str | None = rope.get("rope_type", rope.get("type"))
    return "longrope" if kind == "su" else kind
