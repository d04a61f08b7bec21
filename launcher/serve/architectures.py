"""Which models may be split. The controller imports this too, so it needs only the standard library.

A wrong cut gives plausible nonsense and no error, so a model type is listed only if the tests show that its stages
give the logits of the whole model in transformers.
"""

from collections.abc import Collection

from launcher.contract.checkpoint import Checkpoint, layer_part
from launcher.contract.errors import Finding, Refused
from launcher.serve.weights.recipe import CONVERTED, packings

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
# Their layers are Llama's, but for biases, a sliding window, and norms on the queries and keys.
TORCH_FUSED = frozenset({"llama", "mistral", "qwen2", "qwen3"})
MLX_BATCHED = frozenset(
    """
    cohere cohere2 deepseek_v3 ernie4_5 gemma3 gemma3_text glm4 granite granitemoe llama mistral mixtral olmo2 olmo3
    olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next seed_oss smollm3 stablelm
    """.split()  # noqa: SIM905
)
MLX = MLX_BATCHED | {"gemma2"}
# Some of their layers keep a state in place of keys and values, so their caches stay outside the pool.
MLX_RECURRENT = frozenset({"qwen3_5", "qwen3_5_moe", "qwen3_next"})
# mlx-lm ignores the other models' sliding windows, which is right only for texts that fit into one window.
MLX_WINDOWED = frozenset({"cohere2", "gemma3", "gemma3_text", "olmo3"})
# Their large matrices are transposed or stacked, so `quantize` and the packed modules do not fit them.
TORCH_UNPACKED = frozenset({"gpt2", "gpt_oss", "granitemoe", "qwen3_5_moe", "qwen3_5_moe_text"})
# When mlx-lm converts the other types, it changes their tensors in ways that transformers does not know.
MLX_NAMES_KEPT = MLX - MLX_RECURRENT - TORCH_UNPACKED - {"deepseek_v3"}

SPLITTABLE = {"torch": TORCH, "mlx": MLX}
_MLX_METHODS = ("awq", "compressed-tensors", "gptq", "mxfp4", "mxfp8")
_CHOOSE = "choose an MLX, AWQ or GPTQ model, or the original with `quantize`"


def check_supported(checkpoint: Checkpoint, engines: Collection[str]) -> None:
    kind = checkpoint.architecture
    _check_quantisation(checkpoint, engines)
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


def _check_quantisation(checkpoint: Checkpoint, engines: Collection[str]) -> None:
    kind, settings, ours = checkpoint.architecture, checkpoint.setting("quantization"), checkpoint.setting(CONVERTED)
    if "torch" not in engines:
        method = None if settings else (checkpoint.setting("quantization_config") or {}).get("quant_method")
        if method and method not in _MLX_METHODS and (kind, method) != ("deepseek_v3", "fp8"):
            raise Refused(Finding(f"the mlx engine does not load models that are quantised with {method}", _CHOOSE))
        return
    if settings:
        kinds = {tensor.dtype for tensor in checkpoint.tensors if tensor.name.endswith(".scales")}
        if "U8" in kinds or any(packing.bits not in (4, 8) for packing in packings(checkpoint).values()):
            problem = "the torch engine loads MLX's models only with 4 or 8 bits in the affine mode"
            raise Refused(Finding(problem, 'set engine = "mlx" for every host, or choose another model'))
        if kind in TORCH_UNPACKED:
            problem = f"the torch engine does not load a quantised {kind} model"
            raise Refused(Finding(problem, "serve the unquantised model, without `quantize`"))
        if kind not in MLX_NAMES_KEPT and not ours:
            problem = f"the torch engine does not load a {kind} model that MLX has converted"
            raise Refused(Finding(problem, 'set engine = "mlx" for every host, or `quantize` the original model'))
    elif other := checkpoint.setting("quantization_config"):
        problem = f"the torch engine does not load models that are quantised with {other.get('quant_method')}"
        raise Refused(Finding(problem, _CHOOSE))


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
