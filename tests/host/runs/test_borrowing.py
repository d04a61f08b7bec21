import os

import pytest

from launcher.contract.plan import HostPlan, Plan, Policy, RunPlan
from launcher.contract.status import Endpoint
from launcher.host import system as systems
from launcher.host.runs import borrowing


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def own_files(folder):
    found = (path for path in folder.rglob("*") if ".ddpctl" not in path.relative_to(folder).parts and path.is_file())
    assert not any(path.is_symlink() for path in folder.iterdir())
    return {str(path.relative_to(folder)): path.read_text() for path in found}


@pytest.fixture
def copy(tmp_path):
    (tmp_path / ".ddpctl/queued/job/.ddpctl").mkdir(parents=True)
    return tmp_path / ".ddpctl/queued/job"


def loan_of(origin, copy, shared=()):
    run = RunPlan("job", "0001-a", {}, Endpoint("", 0), Endpoint("", 0), "", Policy(shared=shared), 0)
    return borrowing.Loan(systems.current(), Plan(run, HostPlan("h", "", "", str(copy), (), origin=str(origin))))


def test_what_the_job_writes_ends_in_the_workdir_and_its_older_code_does_not(tmp_path, copy):
    write(tmp_path, {"src/a.py": "edited", "synced.txt": "0", "model.pt": "0", "data/x": "0"})
    write(copy, {"src/a.py": "submitted", "gone.py": "submitted", "synced.txt": "0"})
    loans = [loan_of(tmp_path, copy) for _ in range(2)]  # as of two hosts that share the folder

    written = {"new": "1", "runs/1/log": "1", "src/log": "1", "synced.txt": "11", "data/y": "1"}
    write(copy, {**written, "model.tmp": "1"})
    os.replace(copy / "model.tmp", copy / "model.pt")
    for loan in loans:
        loan.give_back()

    assert own_files(tmp_path) == {**written, "src/a.py": "edited", "model.pt": "1", "data/x": "0"}
    assert (copy / "runs/1/log").read_text() == "1"


def test_a_file_that_changed_in_the_workdir_meanwhile_is_kept_in_both(tmp_path, copy):
    loan = loan_of(tmp_path, copy)
    write(copy, {"result": "own", "runs/own": "own"})
    write(tmp_path, {"result": "other", "runs/other": "other"})

    loan.give_back()

    assert own_files(tmp_path) == {"result": "other", "runs/own": "own", "runs/other": "other"}
    assert (copy / "result").read_text() == "own"


def test_a_shared_file_is_a_file_in_the_copy_only_while_the_job_runs(tmp_path, copy):
    write(tmp_path, {"last.pt": "0"})
    loan = loan_of(tmp_path, copy, shared=("last.pt",))
    assert not (copy / "last.pt").is_symlink() and (copy / "last.pt").read_text() == "0"
    write(copy, {"last.pt": "1"})

    loan.give_back()

    assert own_files(tmp_path) == {"last.pt": "1"} and (copy / "last.pt").is_symlink()


def test_paths_that_cannot_be_linked_are_named(tmp_path, copy, monkeypatch):
    def forbidden(*_):
        raise OSError("A required privilege is not held by the client")

    write(tmp_path, {"src/data": "", "a.py": ""})
    write(copy, {"src/b.py": "", "a.py": ""})
    monkeypatch.setattr(os, "symlink", forbidden)
    assert borrowing.link(str(tmp_path), str(copy)) == [str(tmp_path / "src/data")]
