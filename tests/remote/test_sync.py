"""Most of these sync to a local host with a workdir of its own: the same agent and calls, without sshd."""

import os
import random
import shutil
import textwrap

import pytest

from launcher.config.model import Host, Sync
from launcher.contract.blocks import BLOCK
from launcher.contract.errors import Finding, Refused
from launcher.contract.events import Progress
from launcher.host import system
from launcher.host.agent.workdir import Workdir
from launcher.project.manifest import take_manifest
from launcher.remote.fleet import Fleet
from launcher.remote.sync import sync
from tests.support.jobs import STAY


@pytest.fixture
def pair(tmp_path):
    fleet = Fleet([Host("one", "local")])
    yield Pair(fleet, tmp_path / "project", tmp_path / "workdir")
    fleet.close()


class Pair:
    def __init__(self, fleet, project, workdir):
        self.fleet, self.project, self.workdir = fleet, project, workdir
        project.mkdir()

    def sync(self, files=None, manifest=None, settings=None):
        write(self.project, files or {})
        events = []
        sync(
            self.fleet,
            {"one": str(self.workdir)},
            manifest or take_manifest(self.project, settings or Sync()),
            events.append,
            self.fleet.hosts,
        )
        self.warnings = [event for event in events if isinstance(event, Finding)]
        self.progress = [event for event in events if isinstance(event, Progress)]
        return tree(self.workdir)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def tree(folder):
    paths = [
        path for path in folder.rglob("*") if ".ddpctl" not in path.parts and (path.is_symlink() or path.is_file())
    ]
    return {str(p.relative_to(folder)): f"-> {os.readlink(p)}" if p.is_symlink() else p.read_text() for p in paths}


def test_only_changed_files_travel(pair):
    pair.sync({"a.py": "one", "deep/b.py": "two"})
    before = (pair.workdir / "deep/b.py").stat()

    os.utime(pair.project / "deep/b.py")
    assert pair.sync({"a.py": "ONE"}) == {"a.py": "ONE", "deep/b.py": "two"}
    assert (pair.workdir / "deep/b.py").stat().st_ctime_ns == before.st_ctime_ns
    pair.sync()
    assert pair.progress == []


def test_a_change_that_keeps_the_size_and_the_time_is_seen(pair):
    pair.sync({"a.py": "one"})
    before = (pair.project / "a.py").stat()
    write(pair.project, {"a.py": "two"})
    os.utime(pair.project / "a.py", ns=(before.st_atime_ns, before.st_mtime_ns))

    assert pair.sync() == {"a.py": "two"}


def test_run_bits_privacy_symlinks_and_odd_names_are_kept(pair):
    odd = "a b/$(id) 'é'\n\"-x*.txt"
    write(pair.project, {"tool.sh": "", ".env": "", odd: "odd", os.fsdecode(b"latin-\xe9"): ""})
    (pair.project / "tool.sh").chmod(0o755)
    (pair.project / ".env").chmod(0o600)
    (pair.project / "data").symlink_to("/no/such/place")

    assert pair.sync() == tree(pair.project)
    assert os.access(pair.workdir / "tool.sh", os.X_OK)
    assert (pair.workdir / ".env").stat().st_mode & 0o077 == 0
    (pair.project / "tool.sh").chmod(0o644)
    (pair.project / odd).chmod(0o600)
    pair.sync()
    assert (pair.workdir / odd).stat().st_mode & 0o077 == 0
    assert not (pair.workdir / "tool.sh").stat().st_mode & 0o111


def test_a_large_file_arrives_whole_with_progress(pair):
    text = "".join(random.Random(1).choices("abcdef", k=3_000_000))

    assert pair.sync({"big": text, "small": "x"}) == {"big": text, "small": "x"}
    assert len(pair.progress) > 4
    assert pair.progress[-1].done == pair.progress[-1].total


def test_a_sync_deletes_only_what_an_earlier_one_wrote(pair):
    write(pair.workdir, {"was-here.py": "same"})
    pair.sync({"old/gone.py": "", "out/README": "", "out/start.pt": "initial", "was-here.py": "same"})
    write(pair.workdir, {"out/step9.pt": "checkpoint", "out/start.pt": "trained further"})
    shutil.rmtree(pair.project)
    pair.project.mkdir()

    assert pair.sync() == {"out/step9.pt": "checkpoint", "out/start.pt": "trained further", "was-here.py": "same"}
    assert not (pair.workdir / "old").exists()


def test_a_synced_file_that_the_job_rewrote_is_kept(pair):
    pair.sync({"model.pt": "initial"})
    write(pair.workdir, {"model.pt": "trained"})

    assert pair.sync({"new.py": ""})["model.pt"] == "trained"
    assert "kept the host's own changes to model.pt" in pair.warnings[0].message
    assert "delete" not in pair.warnings[0].remedy


def test_what_a_sync_must_replace_but_did_not_write_is_set_aside(pair):
    pair.sync({"train.py": "ours", "model.pt": "initial"})
    write(
        pair.workdir,
        {"train.py": "edited there", "model.pt": "trained", "notes": "theirs", "folder/file": "in the way"},
    )

    now = pair.sync({"model.pt": "newer", "notes": "ours", "folder": "a file"})

    assert now == tree(pair.project)
    (aside,) = (pair.workdir / ".ddpctl/replaced").iterdir()
    saved = {str(path.relative_to(aside)): path.read_text() for path in aside.rglob("*") if path.is_file()}
    assert saved == {"train.py": "edited there", "model.pt": "trained", "notes": "theirs", "folder/file": "in the way"}
    assert str(aside) in pair.warnings[0].remedy


def test_a_workdir_that_is_the_project_is_never_synced(pair):
    pair.workdir.symlink_to(pair.project)
    write(pair.project, {"ckpt.txt": "step 1", "train.py": "old"})
    manifest = take_manifest(pair.project, Sync())

    assert pair.sync({"ckpt.txt": "step 22", "train.py": "saved"}, manifest) == {
        "ckpt.txt": "step 22",
        "train.py": "saved",
    }
    assert sorted(os.listdir(pair.project)) == ["ckpt.txt", "train.py"]


@pytest.mark.parametrize("by", ["exclude", ".gitignore"])
def test_what_the_sync_now_leaves_out_stays_on_the_host(pair, by):
    pair.sync({"data/a": "1", "data/b": "2", "gone.py": ""})
    (pair.project / "data/b").unlink()
    (pair.project / "gone.py").unlink()

    now = pair.sync({".gitignore": "data/" * (by == ".gitignore")}, settings=Sync(("data/",) * (by == "exclude")))

    assert now.keys() == {".gitignore", "data/a", "data/b"}


def test_a_file_that_was_set_aside_is_reported_though_the_sync_fails_and_until_one_succeeds(pair):
    write(pair.workdir, {"last.pt": "the host's"})
    write(pair.project, {"last.pt": "ours", "vanishes": ""})
    manifest, events = take_manifest(pair.project, Sync()), []
    (pair.project / "vanishes").unlink()

    with pytest.raises(Refused):
        sync(pair.fleet, {"one": str(pair.workdir)}, manifest, events.append, pair.fleet.hosts)

    assert "replaced the host's own last.pt" in str(events)
    pair.sync()
    assert "replaced the host's own last.pt" in pair.warnings[0].message
    pair.sync()
    assert pair.warnings == []


def test_a_rename_in_letter_case_alone_keeps_the_file_on_a_disk_that_ignores_case(tmp_path, monkeypatch):
    monkeypatch.setattr(Workdir, "_full", lambda self, name: f"{self.path}/{name.lower()}")
    write(tmp_path / "project", {"Model.py": "code"})
    (signature,) = take_manifest(tmp_path / "project", Sync()).signatures.values()
    folder = Workdir(system.current(), str(tmp_path))
    folder.receive("Model.py", signature, memoryview(b"code"), True)

    changes = folder.compare({"model.py": signature})

    assert (changes.delete, changes.write, changes.set_aside) == (["Model.py"], ["model.py"], [])


def test_one_changed_byte_of_a_large_file_sends_one_block(pair):
    text = "".join(letter * BLOCK for letter in "abcdef")
    pair.sync({"big": text})

    assert pair.sync({"big": text[:-1] + "!"}) == {"big": text[:-1] + "!"}
    assert pair.progress[-2].done == BLOCK
    assert not (pair.workdir / ".ddpctl/partial").exists()


def test_a_file_deleted_on_the_host_comes_back(pair):
    pair.sync({"a.py": "one"})
    (pair.workdir / "a.py").unlink()

    assert pair.sync() == {"a.py": "one"}


def test_nothing_is_written_or_deleted_through_a_link_on_the_host(pair, tmp_path):
    pair.sync({"data/a": "ours"})
    shutil.move(pair.workdir / "data", tmp_path / "outside")
    (pair.workdir / "data").symlink_to(tmp_path / "outside")
    (pair.project / "data/a").unlink()

    with pytest.raises(Refused, match="is a link or a file here"):
        pair.sync({"data/b": "new"})
    assert tree(tmp_path / "outside") == {"a": "ours"}


def test_a_file_that_changes_while_it_is_sent_is_sent_again(pair):
    write(pair.project, {"a.py": "one"})
    manifest = take_manifest(pair.project, Sync())
    pair.sync({"a.py": "two"}, manifest)

    assert pair.sync({"a.py": "one"}) == {"a.py": "one"}
    assert pair.warnings == []


@pytest.mark.parametrize("seed", range(3))
def test_after_any_edits_the_workdir_equals_the_project(pair, seed):
    chance = random.Random(seed)
    for step in range(40):
        for _ in range(3):
            path = pair.project.joinpath(*chance.choices("abc", k=chance.randint(1, 3)))
            for parent in reversed(path.relative_to(pair.project).parents):
                if (pair.project / parent).is_symlink() or (pair.project / parent).is_file():
                    (pair.project / parent).unlink()
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            action = chance.choice(["write", "write", "link", "delete"])
            if action == "write":
                path.write_text(str(step))
            elif action == "link":
                path.symlink_to(chance.choice(["nowhere", "../nowhere"]))
        assert pair.sync() == tree(pair.project)
        assert pair.warnings == []


def test_many_files_sync_and_then_need_nothing(pair):
    files = {f"d{number % 30}/f{number}": str(number) for number in range(1500)}

    assert pair.sync(files) == files
    pair.sync()
    assert pair.progress == []


@pytest.mark.parametrize("options", [[], ["--no-sync"]])
def test_code_under_a_live_run_of_another_job_is_not_changed(cluster, options):
    cluster.on(1, "rm -rf common; mkdir common; cat > common/job.py", input=textwrap.dedent(STAY))
    hosts = cluster.hosts_file('workdir = "common"\n[job]\nscript = "job.py"', hosts=["node1"])
    first = cluster.project({"job.py": STAY, "hosts.toml": hosts})
    second = cluster.project({"job.py": "print('other')", "hosts.toml": hosts})
    cluster.ddpctl("start", *options, cwd=first, check=True)
    try:
        refused = cluster.ddpctl("run", cwd=second)
    finally:
        cluster.ddpctl("stop", cwd=first, check=True)

    assert refused.returncode == 3
    assert f"the job {first.name} is running in" in refused.stderr
    assert "other" not in (cluster.home(1) / "common/job.py").read_text()
    assert "other" in cluster.ddpctl("run", cwd=second, check=True).stdout
