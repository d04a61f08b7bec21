"""`ddpctl serve MODEL -H a,b`, with no hosts file."""

import json
import shutil
import signal
import sys

import pytest

from launcher import Cluster, ConfigError, Refused
from launcher.config.load import load
from launcher.config.serving import with_model
from tests.support.jobs import STAY
from tests.support.local import LocalProject
from tests.support.models import add_tokenizer, tiny_model
from tests.support.sshd import free_port

KEY = {"DDPCTL_API_KEY": "open-sesame-7"}
MODELS = """
import sys
from launcher.ops.api.client import ApiClient
print(ApiClient(sys.argv[1].removesuffix("/v1"), "open-sesame-7").model())
"""


@pytest.mark.timeout(900)
def test_a_newcomer_serves_uses_changes_and_stops_a_model(make_cluster):
    pair = make_cluster(2)
    folder = pair.project({})
    tiny_model("llama", folder / "old")
    add_tokenizer(folder / "old")
    for name in ("new", "odd", "wordless"):
        shutil.copytree(folder / "old", folder / name)
    settings = json.loads((folder / "old/config.json").read_text())
    (folder / "odd/config.json").write_text(json.dumps({**settings, "model_type": "gemma3n_text"}))
    for path in (folder / "wordless").glob("tokenizer*"):
        path.unlink()
    port = f"--port={free_port()}"

    def ddpctl(*words, hosts="node1,node2", **options):
        return pair.ddpctl(*words, "-H", hosts, cwd=folder, env=KEY, timeout=400, **options)

    def serve(model, **options):
        return ddpctl("serve", model, port, "--python", pair.python, "--json", **options)

    def answering():
        return ddpctl("chat", "--max-tokens=2", "--json", "Hello", hosts="node2,node1", check=True).json()["model"]

    try:
        first = serve("old", check=True)
        assert (first.json()["api_healthy"], first.json()["command"]) == (True, ["serve", "old"])
        assert "ddpctl chat -H node1,node2" in first.stderr
        assert "2 of 2 took part" in ddpctl("test", check=True).stdout
        assert "[node2:1] stage 1" in ddpctl("logs", check=True).stdout
        assert "is on node1" in ddpctl("chat", "Hello", hosts="node2").stderr
        with pair.popen("forward", "--port=0", "-H", "node1,node2", cwd=folder) as forward:
            url = forward.stdout.readline().strip()
            listed = pair.run(sys.executable, "-c", MODELS, url)
            forward.send_signal(signal.SIGINT)
        assert listed.stdout == "old\n"

        assert "already running" in serve("old").stderr
        pair.on("node2", "chmod a-w .ddpctl/models/*")
        for model, words in [("odd", "not known to split"), ("wordless", "no tokenizer"), ("new", "node2")]:
            refused = serve(model)
            assert (refused.returncode, "run 1 is left running" in refused.stderr) == (3, True), refused
            assert words in refused.stdout
        assert answering() == "old"
        assert ddpctl("status", "--json", check=True).json()["notes"] == []

        pair.on("node2", "chmod u+w .ddpctl/models/*")
        assert serve("new", check=True).json()["run"].startswith("0002")
        assert answering() == "new"
    finally:
        ddpctl("stop", check=True)
    stopped = ddpctl("test")
    assert (stopped.returncode, "ddpctl serve new" in stopped.output) == (1, True)


def test_a_model_never_replaces_a_run_of_the_users_own_program_unasked(tmp_path):
    project = LocalProject(tmp_path, {"job.py": STAY}, 'hosts = ["local", "local"]\n[job]\nscript = "job.py"')
    with Cluster(project.path / "hosts.toml") as cluster:
        cluster.start()
        try:
            with pytest.raises(Refused, match="already running"):
                cluster.serve(tmp_path / "model")
            with pytest.raises(ConfigError, match="has no API"), cluster.chat():
                pass
        finally:
            assert cluster.stop().was_running


def test_the_model_takes_the_place_of_the_files_program_or_model_and_is_found_from_here(tmp_path, monkeypatch):
    (tmp_path / "runs/best").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "runs")
    (tmp_path / "hosts.toml").write_text('hosts = ["a"]\n[job]\nscript = "t.py"\nshared = ["out"]\n[torchrun]')
    served = with_model(load(), "best")
    assert (served.serve.model, served.api.port) == ("runs/best", 8100)
    assert (served.hosts[0].program.given, served.torchrun, served.job.shared) == (False, None, ())

    (tmp_path / "hosts.toml").write_text('hosts = ["a"]\n[serve]\nmodel = "org/one"\nmax_batch = 3\nport = 9000')
    served = with_model(load(), "org/two")
    assert (served.serve.model, served.serve.max_batch, served.api.port) == ("org/two", 3, 9000)
    for model, port in [(" ", None), ("a\nb", None), ("org/two", 70000)]:
        with pytest.raises(ConfigError):
            with_model(load(), model, port)
