import os
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher import Refused
from launcher.config.model import Host
from launcher.host.calls.pull import send
from launcher.ops.pull import _place
from tests.support.waiting import wait_until


@pytest.fixture
def project(cluster):
    hosts = cluster.hosts_file('[job]\nscript = "job.py"\nenv = { WHO = "us" }\nsecrets = ["TOKEN"]')
    script = """
        import os, pathlib
        pathlib.Path("out/deep").mkdir(parents=True, exist_ok=True)
        pathlib.Path("out/deep/result.bin").write_bytes(os.environ["RANK"].encode() * 1_200_000)
        pathlib.Path("out/empty").touch()
        if os.environ["RANK"] == "0" and not os.path.exists("latest.pt"):
            os.symlink("out/deep/result.bin", "latest.pt")
            os.symlink("/etc", "out/elsewhere")
    """
    return cluster.project({"job.py": script, "hosts.toml": hosts})


def ddpctl(cluster, project, *words, **options):
    return cluster.ddpctl(*words, cwd=project, env={"TOKEN": "hunter2-hunter2"}, **options)


@pytest.mark.parametrize("python", ["python", "python3"])
def test_exec_runs_in_the_jobs_environment_and_folds_identical_output(cluster, project, python):
    code = (
        "import os, sys; print(sys.executable, os.environ['WHO'], os.environ['TOKEN'], os.getcwd()[-5:], sys.argv[1])"
    )

    result = ddpctl(cluster, project, "exec", "--", python, "-c", code, "$(id) *", check=True)

    assert result.stdout == f"== node[1-3]\n{cluster.python} us *** {str(project)[-5:]} $(id) *\n"


def test_exec_shows_the_odd_host_and_exits_with_its_code(cluster, project):
    cluster.on(2, "touch odd")

    result = ddpctl(cluster, project, "exec", "--json", "sh", "-c", "test ! -e ~/odd || { echo oh >&2; exit 7; }")

    assert result.returncode == 7
    assert result.json()["results"] == [
        {"hosts": ["node1", "node3"], "exit_code": 0, "output": ""},
        {"hosts": ["node2"], "exit_code": 7, "output": "oh\n"},
    ]


def test_an_interrupted_exec_ends_its_command(cluster, project):
    def sleeping():
        return [process for process in cluster.processes(3) if process.command == "sleep 601"]

    with cluster.popen("exec", "sh", "-c", "setsid sleep 601 & wait", cwd=project, env={"TOKEN": "x"}) as running:
        wait_until(sleeping, "the command")
        running.send_signal(signal.SIGINT)
        assert running.wait(60) == 130
    wait_until(lambda: not sleeping(), "the command to end")


def test_pull_keeps_each_hosts_files_apart_and_out_of_the_next_sync(cluster, project):
    ddpctl(cluster, project, "run", check=True)

    first = ddpctl(cluster, project, "pull", "out", "--json", check=True).json()["pulled"]
    again = ddpctl(cluster, project, "pull", "out/", "--json", check=True).json()["pulled"]

    for rank, host in enumerate(cluster.hosts):
        assert (project / "pulled" / host / "out/deep/result.bin").read_bytes() == str(rank).encode() * 1_200_000
        assert sorted(os.listdir(project / "pulled" / host / "out")) == ["deep", "empty"]
    assert [(each["fetched"], each["files"]) for each in first + again] == [(2, 2)] * 3 + [(0, 2)] * 3
    assert "synced" not in ddpctl(cluster, project, "run", check=True).stderr


def test_pull_takes_wildcards_and_paths_outside_the_workdir_into_the_target_only(cluster, project, tmp_path):
    ddpctl(cluster, project, "run", check=True)
    cluster.on(2, "echo note > note.txt")

    for path in ("*.pt", "../../note.txt"):
        ddpctl(cluster, project, "pull", path, "--to", tmp_path / "to", check=True)

    files = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file())
    assert files == ["to/node1/latest.pt", "to/node2/note.txt"]
    assert (tmp_path / "to/node1/latest.pt").read_bytes() == b"0" * 1_200_000


def test_pull_of_nothing_says_so(cluster, project):
    result = ddpctl(cluster, project, "pull", "absent")

    assert result.returncode == 1
    assert "no host has a file at absent" in result.stderr
    assert not (project / "pulled").exists()


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x", "link/x", "..", "a/..", "", "a\0"])
def test_no_name_from_a_host_lands_outside_its_folder(tmp_path, name):
    (tmp_path / "host").mkdir()
    (tmp_path / "host/link").symlink_to(Path(tmp_path))

    with pytest.raises(Refused, match="would land outside"):
        _place(tmp_path.resolve() / "host", name, Host("host", "host"))


def test_matches_outside_the_workdir_keep_the_folders_that_tell_them_apart(cluster, project):
    cluster.on(1, "for n in 1 2; do mkdir -p scratch/run$n; echo $n > scratch/run$n/model.pt; done")

    ddpctl(cluster, project, "pull", "~/scratch/run*/model.pt", check=True)

    assert [(project / f"pulled/node1/run{n}/model.pt").read_text() for n in (1, 2)] == ["1\n", "2\n"]


def test_a_local_host_does_not_pull_what_was_pulled(cluster):
    project = cluster.project({"result": ""})
    for _ in range(2):
        cluster.ddpctl("pull", "-H", "local", "*", cwd=project, check=True)

    assert os.listdir(project / "pulled/local") == ["result"]


def test_a_file_that_goes_before_its_turn_is_passed_over(tmp_path):
    (tmp_path / "new").write_text("weights")
    sent = []
    session = SimpleNamespace(closing=threading.Event(), emit=lambda *item: sent.append(item))

    send(session, [str(tmp_path / "old"), str(tmp_path / "new")])

    assert sent == [(1, b"weights"), (1,)]
