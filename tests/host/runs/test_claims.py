import contextlib
import json
import os
import subprocess
import sys
import time

import pytest

from launcher.contract.queue import GpuClaim, Ticket
from launcher.host import system as systems
from launcher.host.runs.claims import PREFIX, Claims
from tests.support.lab import CHECKOUT

SYSTEM = systems.current()
GOOD = {"job": "j", "run": "r", "units": [0]}


@contextlib.contextmanager
def locked(path, text):
    with open(path, "w") as file:
        file.write(text)
        file.flush()
        assert SYSTEM.lock(file.fileno())
        yield


def test_a_claim_is_readable_by_all_and_leaves_nothing(tmp_path):
    claim, reader = GpuClaim("job", "0001-a", (0, 1), SYSTEM.user(), ticket=Ticket(1, 2, "a")), Claims(SYSTEM, tmp_path)
    umask = os.umask(0o077)
    posted = Claims(SYSTEM, tmp_path).post(claim)
    os.umask(umask)

    assert reader.live() == [claim] and (tmp_path / posted.name).stat().st_mode & 0o777 == 0o644
    assert (tmp_path / posted.name).stat().st_mtime > time.time() + 90 * 86400  # so no cleaner of /tmp takes it
    posted.close()
    assert reader.live() == [] and not os.listdir(tmp_path)


def test_a_claim_ends_when_its_holder_is_killed(tmp_path):
    program = (
        "import sys; from launcher.host import system; from launcher.host.runs.claims import Claims, GpuClaim\n"
        "Claims(system.current(), sys.argv[1]).post(GpuClaim('j', 'r', (0,))); print(flush=True); sys.stdin.read()"
    )
    reader, pipes = Claims(SYSTEM, tmp_path), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], cwd=CHECKOUT, **pipes) as holder:
        holder.stdout.readline()
        assert len(reader.live()) == 1
        holder.kill()
    assert reader.live() == [] and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\0\xff",
        "[" * 8000,
        "null",
        json.dumps(GOOD) + " " * 10**6,
        json.dumps({**GOOD, "units": [-1]}),
        json.dumps({**GOOD, "units": "0"}),
        json.dumps({**GOOD, "ticket": [10**400, 0, "r"]}),
        json.dumps({**GOOD, "ticket": [float("nan"), 0, "r"]}),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_claim_is_passed_over_and_kept(tmp_path, text):
    with locked(tmp_path / f"{PREFIX}x", text):
        assert Claims(SYSTEM, tmp_path).live() == []
    assert Claims(SYSTEM, tmp_path).live() == [] and os.listdir(tmp_path) == [f"{PREFIX}x"]


def test_links_fifos_and_folders_are_not_read(tmp_path):
    os.mkfifo(tmp_path / f"{PREFIX}fifo")
    (tmp_path / f"{PREFIX}folder").mkdir()
    (tmp_path / f"{PREFIX}link").symlink_to(tmp_path / "target")
    with locked(tmp_path / "target", json.dumps(GOOD)):
        assert Claims(SYSTEM, tmp_path).live() == []
    assert len(os.listdir(tmp_path)) == 4


def test_a_claims_text_is_made_printable_and_its_user_is_the_files_owner(tmp_path):
    with locked(tmp_path / f"{PREFIX}x", json.dumps({**GOOD, "job": "a\x1b[2J\n\ud800" + "b" * 500, "user": "ann"})):
        (claim,) = Claims(SYSTEM, tmp_path).live()
    assert (claim.job, claim.user) == ("a?[2J??" + "b" * 93, SYSTEM.user())


def test_a_quiet_folder_is_not_read_again_but_a_new_claim_and_an_ended_one_are_seen(tmp_path):
    reader = Claims(SYSTEM, tmp_path)
    with locked(tmp_path / f"{PREFIX}x", json.dumps(GOOD)):
        os.utime(tmp_path, (0, 0))
        assert reader.listed() is reader.listed()
        with contextlib.closing(Claims(SYSTEM, tmp_path).post(GpuClaim("new", "r", (1,)))):
            assert len(reader.listed()) == 2
        os.utime(tmp_path, (1, 1))
        assert len(reader.live()) == 1
    assert reader.live() == [] and reader.listed() == {}
