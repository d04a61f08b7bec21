import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher.contract.framing import FrameReader, FramingError, pack
from launcher.contract.records import decoder

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
texts = st.text(st.characters(exclude_categories=["Cs"]) | st.just("\udce9"))
values = st.recursive(st.none() | st.booleans() | st.integers() | texts, lambda inner: st.lists(inner), max_leaves=5)
frames = st.lists(st.tuples(st.dictionaries(texts, values, max_size=3), st.binary(), st.binary()), max_size=4)


def read_all(data, size):
    pieces = iter([data[start : start + size] for start in range(0, len(data), size)])
    return list(iter(FrameReader(lambda: next(pieces, b"")).next, None))


def encode(message):
    return pack({"message": message})


def messages_in(data, size):
    decode = decoder(tuple[dict[str, object], bytes, bytes])
    return [decode(frame.head["message"], frame.blob) for frame in read_all(data, size)]


@seeded
@given(frames, st.integers(1, 200))
def test_frames_arrive_unchanged_however_the_stream_is_cut_up(sent, size):
    assert messages_in(b"".join(encode(frame) for frame in sent), size) == sent


@seeded
@given(frames, st.data())
def test_a_stream_that_breaks_off_gives_only_its_whole_frames(sent, data):
    stream = b"".join(encode(frame) for frame in sent)
    cut = data.draw(st.integers(0, len(stream)))
    whole = [frame for end, frame in enumerate(sent, 1) if sum(len(encode(f)) for f in sent[:end]) <= cut]

    assert messages_in(stream[:cut], 7) == whole


@seeded
@given(st.binary(), st.binary(max_size=40))
def test_nonsense_gives_frames_or_a_framing_error_and_nothing_else(noise, head):
    for stream in (noise, len(head).to_bytes(4, "big") + bytes(4) + head):
        with contextlib.suppress(FramingError):
            assert all(isinstance(frame.head, dict) for frame in read_all(stream, 5))


def test_stray_text_is_quoted():
    with pytest.raises(FramingError, match="You have mail"):
        read_all(b"You have mail.\n", 100)


def test_a_head_that_is_nested_too_deeply_is_a_framing_error():
    with pytest.raises(FramingError):
        read_all((20_000).to_bytes(4, "big") + bytes(4) + b"[" * 20_000, 4096)
