import json
import struct

import pytest

from launcher.contract.checkpoint import Checkpoint, read_checkpoint, weight_files

HEADER = json.dumps({"__metadata__": {}, "h.0.w": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}}).encode()
WEIGHTS = struct.pack("<Q", len(HEADER)) + HEADER + b"abcd"


def folder(path, **files):
    for name, content in {"config.json": b'{"n_layer": 1}', "model.safetensors": WEIGHTS, **files}.items():
        (path / name).write_bytes(content)
    return str(path)


def test_a_header_tells_where_each_tensor_lies(tmp_path):
    checkpoint = read_checkpoint(folder(tmp_path))
    (tensor,) = checkpoint.tensors
    assert (checkpoint.layers, checkpoint.dtype) == (1, "float16")
    assert WEIGHTS[tensor.offset : tensor.offset + tensor.size] == b"abcd"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.safetensors", WEIGHTS[:-1], "cut short"),
        ("model.safetensors", b"", "not a safetensors file"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("config.json", b"{", "config.json is not JSON"),
        ("config.json", b"[]", "JSON object"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../other.safetensors"}}', "its own folder"),
    ],
)
def test_a_damaged_model_is_named(tmp_path, name, content, words):
    with pytest.raises(ValueError, match=words):
        read_checkpoint(folder(tmp_path, **{name: content}))


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("language_model.model.layers.1.mlp.experts.0.up_proj.scales", "layer-001"),
        ("model.embed_tokens.biases", "embedding"),
        ("lm_head.weight", "head"),
        ("transformer.word_embeddings_layernorm.weight", "shared"),
        ("vision_tower.encoder.layers.0.mlp.weight", None),
        ("model.layers.2.eh_proj.weight", None),  # an extra layer, for speculative decoding
    ],
)
def test_a_tensor_travels_with_its_part(name, part):
    assert Checkpoint({"text_config": {"num_hidden_layers": 2}}, ()).part_of(name) == part


def shards(count, *numbers):
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in numbers]


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (shards(2, 1, 2), shards(2, 1, 2)),
        (["model.safetensors"], ["model.safetensors"]),
        ([*shards(3, 1, 2, 3), "model.safetensors"], shards(3, 1, 2, 3)),
        (shards(3, 1, 2), shards(3, 1, 2, 3)),
        (shards(2, 1), shards(3, 1, 2, 3)),
        ([*shards(2, 1, 2), "model.safetensors"], shards(3, 1, 2, 3)),
    ],
    ids=["stale", "stale, one file", "right", "half downloaded", "stale and half downloaded", "stale and ambiguous"],
)
def test_an_index_that_names_missing_files_gives_way_only_to_one_whole_set(tmp_path, present, expected):
    index = {"weight_map": {file: file for file in shards(3, 1, 2, 3)}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert weight_files(str(tmp_path), present) == expected
    for file in present:
        (tmp_path / file).touch()
    assert weight_files(str(tmp_path)) == expected
