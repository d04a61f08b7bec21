import io
import json
import pickle
import zipfile

import pytest

from launcher.host.transfer.formats import ends_of, is_like_a_checkpoint, is_whole


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data", bytes(200_000))
    return buffer.getvalue()


HEADER = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 400]}}).encode()
FILES = {
    "a.pt": zipped(),
    "a.safetensors": len(HEADER).to_bytes(8, "little") + HEADER + bytes(400),
    "a.json": json.dumps({"step": "x" * 100}).encode(),
    "a.pkl": pickle.dumps(bytes(100)),
}


def judged(name, data):
    return is_whole(name, len(data), *ends_of(io.BytesIO(data), len(data)))


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_a_known_format_is_whole_only_at_its_full_length(name):
    data = FILES[name]
    assert [judged(name, data[:size]) for size in (len(data), len(data) // 2, 20, 0)] == [True, False, False, False]


def test_other_formats_are_not_judged():
    assert [judged("a.bin", b"\1\2\3"), judged("done", b"")] == [None, None]


def test_checkpoints_are_told_from_code_and_logs():
    assert all(map(is_like_a_checkpoint, ["snapshot.pt", "out/checkpoint-5/state.json", "ckpt.txt"]))
    assert not any(map(is_like_a_checkpoint, ["checkpoint.py", "checkpoints/train.log", "data.csv"]))
