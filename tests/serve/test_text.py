import pytest

from launcher.contract.errors import Refused
from launcher.serve.text import Decoder, load_tokenizer
from tests.support.models import add_tokenizer, tiny_model
from tests.support.needs import need_module

need_module("transformers")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return add_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def pieces(decoder, tokens):
    shown = []
    for token in tokens:
        if not decoder.stopped:
            shown.append(decoder.add(token))
    return [piece for piece in (*shown, decoder.finish()) if piece]


def test_characters_of_several_tokens_come_whole(tokenizer):
    assert pieces(Decoder(tokenizer), tokenizer.encode("é世🙂a")) == ["é", "世", "🙂", "a"]


def test_a_character_that_is_cut_off_shows_as_one_replacement(tokenizer):
    assert pieces(Decoder(tokenizer), tokenizer.encode("a世")[:-1]) == ["a", "\N{REPLACEMENT CHARACTER}"]


@pytest.mark.parametrize(
    ("text", "stops", "shown"),
    [
        ("aEN-END!", ["END"], ["a", "EN-"]),
        ("aEN", ["END"], ["a", "EN"]),
        ("aaab", ["aab"], ["a"]),
        ("x世界y", ["y", "世界"], ["x"]),
    ],
)
def test_no_part_of_a_stop_string_is_shown_and_a_false_start_is_not_lost(tokenizer, text, stops, shown):
    assert pieces(Decoder(tokenizer, stops), tokenizer.encode(text)) == shown


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1, "▁three": 2}, "▁one"))
    core.decoder = tokenizers.decoders.Metaspace()
    stripping = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    assert pieces(Decoder(stripping), [1, 2]) == ["two", " three"]
    assert pieces(Decoder(stripping, context=[0]), [1, 2]) == [" two", " three"]


def test_characters_survive_a_tokenizer_that_falls_back_to_bytes():
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.BPE({f"<0x{n:02X}>": n for n in range(256)}, [], byte_fallback=True))
    core.decoder = tokenizers.decoders.ByteFallback()
    bytewise = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    assert pieces(Decoder(bytewise, context="你好".encode()), "世界🙂".encode()) == ["世", "界", "🙂"]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma"])
def test_a_model_without_a_tokenizer_is_refused(architecture, tmp_path):
    tiny_model(architecture, tmp_path)
    with pytest.raises(Refused, match="tokenizer"):
        load_tokenizer(str(tmp_path))
