import textwrap

import pytest

import launcher
from launcher import Cluster, ConfigError, Lines
from tests.support.jobs import STAY
from tests.support.lab import CHECKOUT


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_run_returns_the_result_and_reports_lines_without_printing(project, capfd):
    script = f"""
        import os, pathlib, sys, time
        print(*sys.argv[1:])
        printed = pathlib.Path({str(project / "printed")!r})
        if os.environ["RANK"] == "0":
            printed.touch()
        else:
            while not printed.exists():
                time.sleep(0.02)
            raise KeyError("x")
    """
    (project / "job.py").write_text(textwrap.dedent(script))
    events = []

    with Cluster(hosts=["local", "local"], script="job.py", args=["--epochs", 3], on_event=events.append) as cluster:
        status = cluster.run()
        assert [(lines.rank, lines.text) for lines in cluster.logs(rank=0)] == [(0, "--epochs 3\n")]

    assert (status.state, status.exit_code, status.cause.rank, status.cause.summary) == (
        "failed",
        1,
        1,
        "KeyError: 'x'",
    )
    assert any(isinstance(event, Lines) and event.host == "local-2" for event in events)
    assert capfd.readouterr() == ("", "")


def test_a_job_outlives_its_cluster_object(project):
    (project / "job.py").write_text(STAY.replace("\n    ", "\n"))
    (project / "hosts.toml").write_text('hosts = ["local"]\n[defaults]\nprocs = 2\n[job]\nscript = "job.py"')
    with Cluster() as cluster:
        assert cluster.status().state == "none"
        assert cluster.plan()["world_size"] == 2
        assert cluster.start().live

    with Cluster(project / "hosts.toml") as cluster:
        assert [rank.state for rank in cluster.status().ranks] == ["running", "running"]
        assert {rank for group in cluster.stacks() for rank in group.ranks} == {0, 1}
        assert cluster.stop().was_running
        assert [run.state for run in cluster.runs()] == ["stopped"]


def test_one_cluster_object_runs_a_job_again_and_again(project):
    (project / "job.py").write_text("print('hello')")

    with Cluster(hosts=["local"], script="job.py") as cluster:
        assert [cluster.run().state for _ in range(3)] == ["succeeded"] * 3
        assert cluster.status(2).run.startswith("0002")


def test_problems_are_exceptions_with_findings(project):
    with Cluster(hosts=["local"], script="absent.py") as cluster, pytest.raises(ConfigError) as error:
        cluster.run()

    assert error.value.findings[0].hosts == ("local",)


def test_the_docs_list_every_public_name_and_method():
    docs = (CHECKOUT / "docs/api.md").read_text()
    methods = [name for name in vars(Cluster) if not name.startswith("_")]

    assert [name for name in launcher.__all__ if not getattr(launcher, name) or f"`{name}" not in docs] == []
    assert [name for name in methods if f"`{name}(" not in docs] == []
