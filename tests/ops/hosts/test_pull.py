import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher import Refused
from launcher.config.model import Host
from launcher.host import system
from launcher.host.agent.calls.pull import File, Request, send
from launcher.ops.hosts.pull import _place


def test_pull_keeps_each_hosts_files_apart_and_out_of_the_next_sync(ddpctl, cluster, project):
    ddpctl("run", check=True)

    first = ddpctl("pull", "out", "--json", check=True).json()["pulled"]
    again = ddpctl("pull", "out/", "--json", check=True).json()["pulled"]

    for rank, host in enumerate(cluster.hosts):
        assert (project / "pulled" / host / "out/deep/result.bin").read_bytes() == str(rank).encode() * 1_200_000
        assert sorted(os.listdir(project / "pulled" / host / "out")) == ["deep", "empty"]
    assert [(each["fetched"], each["files"]) for each in first + again] == [(2, 2)] * 3 + [(0, 2)] * 3
    assert "synced" not in ddpctl("run", check=True).stderr


def test_pull_takes_wildcards_and_paths_outside_the_workdir_into_the_target_only(ddpctl, cluster, tmp_path):
    ddpctl("run", check=True)
    cluster.on(2, "echo note > note.txt")

    for path in ("*.pt", "../../note.txt"):
        ddpctl("pull", path, "--to", tmp_path / "to", check=True)

    files = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file())
    assert files == ["to/node1/latest.pt", "to/node2/note.txt"]
    assert (tmp_path / "to/node1/latest.pt").read_bytes() == b"0" * 1_200_000


def test_pull_of_nothing_says_so(ddpctl, project):
    result = ddpctl("pull", "absent")

    assert result.returncode == 1
    assert "no host has a file at absent" in result.stderr
    assert not (project / "pulled").exists()


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x", "link/x", "..", "a/..", "", "a\0"])
def test_no_name_from_a_host_lands_outside_its_folder(tmp_path, name):
    (tmp_path / "host").mkdir()
    (tmp_path / "host/link").symlink_to(Path(tmp_path))

    with pytest.raises(Refused, match="would land outside"):
        _place(tmp_path.resolve() / "host", name, Host("host", "host"))


def test_matches_outside_the_workdir_keep_the_folders_that_tell_them_apart(ddpctl, cluster, project):
    cluster.on(1, "for n in 1 2; do mkdir -p scratch/run$n; echo $n > scratch/run$n/model.pt; done")

    ddpctl("pull", "~/scratch/run*/model.pt", check=True)

    assert [(project / f"pulled/node1/run{n}/model.pt").read_text() for n in (1, 2)] == ["1\n", "2\n"]


def test_a_copy_from_another_folder_is_kept_and_a_link_to_a_folder_is_named(ddpctl, cluster, project):
    cluster.on(1, "mkdir -p a/res c/res/v2; echo a > a/res/f; echo cc > c/res/f; ln -s v2 c/res/latest")

    ddpctl("pull", "~/a/res", check=True)
    second = ddpctl("pull", "~/c/res", check=True)

    assert sorted(path.read_text() for path in (project / "pulled").rglob("f")) == ["a\n", "cc\n"]
    assert "left out res/latest: a link that leads to a folder" in second.stderr


def test_a_local_host_does_not_pull_what_was_pulled(cluster):
    project = cluster.project({"result": ""})
    for _ in range(2):
        cluster.ddpctl("pull", "-H", "local", "*", cwd=project, check=True)

    assert os.listdir(project / "pulled/local") == ["result"]


def test_a_file_that_goes_before_its_turn_is_passed_over(tmp_path):
    (tmp_path / "new").write_text("weights")
    sent = []
    session = SimpleNamespace(closing=threading.Event(), system=system.current())

    send(session, sent.append, [Request(File(name, str(tmp_path / name), 7, 0, 0o644), []) for name in ("old", "new")])

    assert [item.block.data for item in sent if item.block] == [b"weights"]
    assert [item.closed[:2] for item in sent if item.closed] == [("old", "gone"), ("new", "whole")]
