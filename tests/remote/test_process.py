import functools
import os
import random
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.remote.process import ProcessChannel
from tests.support.waiting import wait_until


@pytest.fixture(params=["socket", "pipes, as on Windows"])
def start(request):
    return functools.partial(ProcessChannel, pipes=request.param != "socket")


def test_every_byte_arrives_in_both_directions(start):
    data = random.Random(1).randbytes(3_000_000)
    channel = start(["head", "-c", str(len(data))])
    threading.Thread(target=channel.write, args=(data,)).start()
    assert b"".join(iter(channel.read, b"")) == data
    channel.close()


def test_stderr_is_kept_past_close_and_leaves_no_file(start, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    channel = start(["sh", "-c", 'yes | head -c 200000 >&2; echo "$WORD" >&2'], {**os.environ, "WORD": "last"})
    assert channel.read() == b""
    channel.close()
    assert channel.error_text().endswith("y\nlast\n")
    assert list(tmp_path.iterdir()) == []


def test_close_gives_the_end_of_input_first(start):
    channel = start(["sh", "-c", "cat; exit 7"], grace=60)
    channel.close()
    assert channel.exit_code == 7
    with pytest.raises(OSError):
        channel.write(b"late")


def test_close_ends_a_stubborn_child_and_frees_blocked_threads(start):
    channel = start(["sh", "-c", "trap '' TERM; echo up; sleep 600"], grace=0.05)
    assert channel.read() == b"up\n"
    with ThreadPoolExecutor() as pool:
        reading, writing = pool.submit(channel.read), pool.submit(channel.write, bytes(10_000_000))
        wait_until(lambda: reading.running() and writing.running())
        channel.close()
        assert reading.result() == b""
        assert isinstance(writing.exception(), OSError)
    assert wait_until(lambda: channel.exit_code) == -signal.SIGKILL


def test_the_child_is_out_of_reach_of_ctrl_c():
    channel = ProcessChannel([sys.executable, "-c", "import os; print(os.getsid(0) == os.getpid(), end='')"])
    assert channel.read() == b"True"
    channel.close()


def test_a_channel_costs_one_descriptor():
    before = set(os.listdir("/dev/fd"))
    channels = [ProcessChannel(["cat"]) for _ in range(10)]
    assert len(os.listdir("/dev/fd")) - len(before) <= 10
    for channel in channels:
        channel.close()
    assert len(os.listdir("/dev/fd")) <= len(before)


def test_a_missing_program_raises(start):
    with pytest.raises(FileNotFoundError):
        start(["/no/such/program"])
