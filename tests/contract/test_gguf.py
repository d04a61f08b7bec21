import io
import random

import pytest

from launcher.contract.gguf import models_among, read_header, read_path
from tests.support.llama import outline

TENSORS = {"token_embd.weight": 2048, **{f"blk.{layer}.ffn_up.weight": 4096 for layer in range(4)}}


def test_a_file_its_folder_and_any_of_its_parts_give_the_same_model(tmp_path):
    whole, first = outline(tmp_path / "one/m.gguf"), outline(tmp_path / "parts/m.gguf", split_max_tensors=2)
    (first.parent / "mmproj-f16.gguf").touch()
    (first.parent / f"._{first.name}").touch()
    for path in (whole, whole.parent, first, first.parent, first.with_name("m-00003-of-00003.gguf")):
        gguf = read_path(str(path))[1]
        assert (gguf.tensors, gguf.architecture, gguf.number("block_count")) == (TENSORS, "llama", 4)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda path: path.with_name("m-00002-of-00003.gguf").unlink(), "m-00002-of-00003.gguf is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-5000]), "is cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "is cut short"),
        (lambda path: path.write_text("version 1\noid sha256:0\n"), "only a Git LFS pointer"),
        (lambda path: path.write_text(""), "not a GGUF file"),
        (lambda path: path.write_bytes(b"GGUF\3\0\0\0" + b"\xff" * 99), "is damaged"),
        (lambda path: outline(path.with_name("other.gguf")), "several models: m-00001-of-00003.gguf, other.gguf"),
    ],
)
def test_a_spoilt_model_is_refused_with_the_cause(tmp_path, spoil, problem):
    spoil(outline(tmp_path / "m.gguf", split_max_tensors=2))
    with pytest.raises(ValueError, match=problem):
        read_path(str(tmp_path))


def test_a_renamed_part_is_not_taken_for_a_whole_model(tmp_path):
    renamed = outline(tmp_path / "m.gguf", split_max_tensors=2).rename(tmp_path / "m.gguf")
    with pytest.raises(ValueError, match="is one of 3 parts"):
        read_path(str(renamed))


def test_a_header_with_any_byte_changed_is_read_or_refused_plainly(tmp_path):
    data, chance, refused = outline(tmp_path / "m.gguf").read_bytes(), random.Random(0), 0
    for _ in range(2000):
        spoilt = bytearray(data)
        spoilt[chance.randrange(600)] = chance.randrange(256)
        try:
            read_header(io.BytesIO(spoilt), "m.gguf", len(data))
        except ValueError:
            refused += 1
    assert 0 < refused < 2000


@pytest.mark.parametrize(
    ("tag", "found"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("Q4_K", []),
        ("F16", ["m.f16.gguf"]),
        ("Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
    ],
)
def test_a_tag_picks_the_file_that_ends_with_it(tag, found):
    names = ["m-Q4_K_M.gguf", "m-IQ4_K_M.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", "README.md"]
    assert models_among([*names, *(f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2))], tag) == found
