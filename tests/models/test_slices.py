import pytest

from launcher.contract.checkpoint import read_checkpoint
from launcher.models.slices import slice_for
from launcher.models.source import open_folder
from launcher.serve.adapters import load_adapter
from tests.support.models import LAYOUT, add_tokenizer, tiny_model, torch_logits, worst_error
from tests.support.needs import need_module

need_module("mlx_lm")


def write(pieces, folder):
    folder.mkdir()
    for piece in pieces:
        (folder / piece.name).write_bytes(b"".join(piece.chunks()))
    return str(folder)


@pytest.mark.parametrize("engine", ["torch", "mlx"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3_moe", "qwen3_5"])
def test_stages_run_exactly_from_their_slices_of_a_sharded_model(architecture, engine, tmp_path):
    model = tiny_model(architecture, tmp_path / "whole", sliding_window=24)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    source, adapters = open_folder(tmp_path / "sharded"), []
    for layers in (range(2), range(2, 3), range(3, 5)):
        folder = write(slice_for(source, layers), tmp_path / str(layers.start))
        adapters.append(load_adapter(engine, folder, read_checkpoint(folder), layers, "float32", "cpu"))
        adapters[-1].reserve(LAYOUT)
    assert worst_error(adapters, torch_logits(model)) < 3e-4


@pytest.mark.parametrize(("tied", "ending"), [(True, "model-embedding"), (False, "model-head")])
def test_a_slice_holds_only_what_its_stage_needs(tied, ending, tmp_path):
    tiny_model("llama", tmp_path, tie_word_embeddings=tied)
    add_tokenizer(tmp_path)
    (tmp_path / "notes.txt").write_text("private")

    def names(layers):
        common = {"config", "ddpctl-tensors", "model-shared"}
        return {piece.name.split(".")[0] for piece in slice_for(open_folder(tmp_path), layers)} - common

    text = {"tokenizer", "tokenizer_config", "chat_template", "generation_config"}
    assert names(range(1)) == {"model-embedding", "model-layer-000", *text}
    assert names(range(1, 3)) == {"model-layer-001", "model-layer-002"}
    assert names(range(4, 5)) == {"model-layer-004", ending, *text}


def test_a_piece_can_be_read_from_and_to_any_byte(tmp_path):
    tiny_model("llama", tmp_path)
    piece = slice_for(open_folder(tmp_path), range(1, 2))[-2]
    whole = b"".join(piece.chunks())
    assert len(whole) == piece.size
    for cut in (0, 5, len(piece.head), len(piece.head) + 256, piece.size // 2, piece.size):
        assert (b"".join(piece.chunks(0, cut)), b"".join(piece.chunks(cut))) == (whole[:cut], whole[cut:])
