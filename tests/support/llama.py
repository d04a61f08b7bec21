"""GGUF files, written with llama.cpp's own Python package, and the programs that run them."""

import contextlib
import json
import sys
from pathlib import Path

from tests.support.cluster import run
from tests.support.needs import TOOLS, need_module, need_program

PLAIN, WITH_RPC = TOOLS / "llama/bin", TOOLS / "llama-rpc/bin"
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def programs(folder):
    """Returns the folder, if .ci/setup.d/llama.sh has filled it."""
    return Path(need_program("ggml-rpc-server" if folder == WITH_RPC else "llama-server", folder)).parent


def write(path, settings, tensors, architecture="llama", **options):
    """Writes float32 tensors, or pairs of bytes and their type. Returns the first file."""
    need_module("gguf")
    import gguf

    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}-00001-of-*")) if options.get("split_max_tensors") else path


def outline(path, layers=4, architecture="llama", **options):
    """A file with a model's shape and no sense. Each layer has 4,096 bytes, and the embedding 2,048."""
    import numpy

    numbers = {"block_count": layers, "context_length": 4096, "embedding_length": 32, "attention.head_count": 4}
    settings = {f"{architecture}.{key}": value for key, value in numbers.items()}
    tensors = {f"blk.{layer}.ffn_up.weight": numpy.zeros((32, 32), "f") for layer in range(layers)}
    tensors = {"token_embd.weight": numpy.zeros((16, 32), "f"), **tensors}
    return write(path, {**settings, "tokenizer.ggml.tokens": ["a", "é"]}, tensors, architecture, **options)


def loud_adapter(path):
    """A random LoRA for `real_gguf`, strong enough to change any answer."""
    import numpy

    random = numpy.random.default_rng(0)
    shapes = {"lora_a": (8, 576), "lora_b": (576, 8)}
    tensors = {
        f"blk.{layer}.attn_output.weight.{half}": random.normal(size=shape).astype("f")
        for layer in (0, 29)
        for half, shape in shapes.items()
    }
    return write(path, {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}, tensors)


def real_gguf(path, **options):
    """Converts the tests' real model to Q8_0."""
    from tests.support.models import real_model

    folder = Path(real_model())
    config, tokenizer, extra = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    words, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    settings = {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": float(config["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(words, key=words.get),
        "tokenizer.ggml.token_type": [3 if number in special else 1 for number in range(len(words))],
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": extra["chat_template"],
    }
    head = config["hidden_size"] // config["num_attention_heads"]
    return write(path, settings, dict(_tensors(folder / "model.safetensors", head)), **options)


def _tensors(path, head):
    need_module("gguf")
    import gguf
    import numpy
    import safetensors

    for name, stored in safetensors.deserialize(path.read_bytes()):
        values = (numpy.frombuffer(stored["data"], "u2").astype("u4") << 16).view("f").reshape(stored["shape"])
        for theirs, ours in _NAMES.items():
            name = name.replace(theirs, ours)
        if "attn_q" in name or "attn_k" in name:  # llama.cpp rotates neighbours, and transformers halves
            values = values.reshape(-1, 2, head // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType.Q8_0
        yield name, (gguf.quantize(values, kind), kind) if values.ndim == 2 else values


def hosts_file(folder, model, hosts, serve=""):
    """`hosts` has each host's own lines. A bare Python will do, so none is named."""
    tables = "".join(f"[hosts.{name}]\n{lines}\n" for name, lines in hosts.items())
    defaults = f'[defaults]\nllama_cpp = {json.dumps(str(folder))}\nenv = {{ OMP_NUM_THREADS = "1" }}\n'
    return f"{tables}{defaults}[serve]\nmodel = {json.dumps(str(model))}\n{serve}\n"


@contextlib.contextmanager
def started(cluster, project, env=None):
    """Yields a function that runs a verb, with the result of `start` as its `start`."""

    def ddpctl(*words, check=True):
        return cluster.ddpctl(*words, cwd=project, env=env, check=check)

    try:
        ddpctl.start = ddpctl("start")
        yield ddpctl
    finally:
        ddpctl("stop")


def request(cluster, host, path, body=None, port=8100, **headers):
    """Asks the API from its own host. Returns the status, the reply, and the origin that may read it."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    argv = cluster.command_on(host, sys.executable, "-c", _REQUEST)
    return run(argv, input=json.dumps([port, path, body, headers]), text=True, check=True).json()


_REQUEST = """
import http.client, json, sys
port, path, body, headers = json.load(sys.stdin)
connection = http.client.HTTPConnection("127.0.0.1", port)
connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
reply = connection.getresponse()
print(json.dumps([reply.status, json.load(reply), reply.getheader("Access-Control-Allow-Origin")]))
"""
