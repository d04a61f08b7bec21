import socket
import textwrap

import pytest

import launcher
from launcher import Cluster, CommandOutput, ConfigError, DdpctlError, Lines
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


def test_each_hub_order_is_logged_once_for_each_host(project, caplog):
    (project / "job.py").write_text("print('hello')")

    with caplog.at_level("DEBUG", "launcher.ops.runs.logs"), Cluster(hosts=["local", "local"], script="job.py") as job:
        job.run()

    orders = [record.args for record in caplog.records if "hub order" in record.msg]
    assert {host for host, _ in orders} == {"local", "local-2"}
    assert len(set(orders)) == len(orders)


def test_problems_are_exceptions_with_findings(project):
    with Cluster(hosts=["local"], script="absent.py") as cluster, pytest.raises(ConfigError) as error:
        cluster.run()

    assert error.value.findings[0].hosts == ("local",)


def test_init_writes_a_file_on_whose_hosts_exec_and_pull_work(project):
    written = Cluster.init(["local", "local"], path=project / "two.toml", check=False)

    with Cluster(written.path) as cluster:
        cluster.connect()
        executed = cluster.exec(["sh", "-c", "echo 1 > result; echo done; exit 4"])
        pulled = cluster.pull("result", to=project / "back")

    assert (project / "two.toml").read_text() == written.text
    assert (executed.exit_code, executed.results) == (4, (CommandOutput(("local", "local-2"), 4, "done\n"),))
    assert [(each.host, each.fetched) for each in pulled] == [("local", 1), ("local-2", 1)]
    assert (project / "back/local-2/result").read_text() == "1\n"


@pytest.mark.parametrize("argv", [[], "ls -l"])
def test_exec_takes_only_a_list_of_words(project, argv):
    with Cluster(hosts=["local"]) as cluster, pytest.raises(ConfigError, match="list of words"):
        cluster.exec(argv)


def test_chat_and_forward_reach_the_api_only_while_the_job_runs(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = f"""
        import http.server, json

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.reply("application/json", json.dumps(dict(data=[dict(id="echo")])))

            def do_POST(self):
                asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                text = "+".join(message["content"] for message in asked["messages"])
                chunk = dict(choices=[dict(delta=dict(content=text), finish_reason="stop")])
                self.reply("text/event-stream", "data: " + json.dumps(chunk))

            def reply(self, kind, body):
                self.send_response(200)
                self.send_header("Content-Type", kind)
                self.end_headers()
                self.wfile.write(body.encode())

        http.server.HTTPServer(("127.0.0.1", {port}), Handler).serve_forever()
    """
    (project / "job.py").write_text(textwrap.dedent(server))
    (project / "hosts.toml").write_text(f'hosts = ["local"]\n[job]\nscript = "job.py"\n[api]\nport = {port}')

    with Cluster() as cluster:
        cluster.start()
        try:
            with cluster.chat(system="be brief") as chat:
                assert (chat.model, "".join(chat.ask("hello"))) == ("echo", "be brief+hello")
            with cluster.forward() as forwarded:
                assert forwarded == (f"http://127.0.0.1:{port}", f"http://127.0.0.1:{port}/v1")
        finally:
            cluster.stop()
        with pytest.raises(DdpctlError, match="is not running"), cluster.forward():
            pass


def test_the_docs_list_every_public_name_and_method():
    docs = (CHECKOUT / "docs/api.md").read_text()
    methods = [name for name in vars(Cluster) if not name.startswith("_")]

    assert [name for name in launcher.__all__ if not getattr(launcher, name) or f"`{name}" not in docs] == []
    assert [name for name in methods if f"`{name}(" not in docs] == []


def test_paths_and_numbers_are_taken_as_text_and_a_closed_cluster_says_that_it_is_closed(project):
    (project / "out").write_text("x")
    with Cluster(hosts=["local"]) as cluster:
        assert cluster.exec(["echo", 1]).results[0].output == "1\n"
        assert cluster.pull(project.joinpath("out").relative_to(project))[0].files == 1
    with pytest.raises(ConfigError, match="has been closed"):
        cluster.status()
