"""A GGUF model over three hosts, on the programs that scripts/build_llama.sh makes."""

import os
import re
import signal

import pytest

from tests.support.llama import WITH_RPC, hosts_file, programs, request, started
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

CAPITAL = ("chat", "--temperature", "0", "--max-tokens", "7", "What is the capital of France?")
PARIS = "The capital of France is Paris."
LAYERS = {"node1": "layers = 7", "node2": "layers = 11", "node3": "layers = 12"}
QUESTION = {"prompt": "One, two,", "max_tokens": 2}


def project_for(cluster, model, serve="", hosts=LAYERS):
    return cluster.project({"hosts.toml": hosts_file(programs(WITH_RPC), model, hosts, f"max_context = 512\n{serve}")})


def worker_on(cluster, host):
    (found,) = [each for each in cluster.processes(host) if each.command.split()[0].endswith("/ggml-rpc-server")]
    return found


def test_every_verb_works_and_no_worker_listens_on_the_network(cluster, model):
    project = project_for(cluster, model, 'cors = ["HTTP://localhost:3000/"]\nspeculation = "ngram"')
    with started(cluster, project) as ddpctl:
        assert "node2: layers 7-17 of 30" in ddpctl.start.stderr
        status = ddpctl("status", "--json").json()
        assert status["api_healthy"] and [rank["state"] for rank in status["ranks"]] == ["running"] * 3
        assert ddpctl(*CAPITAL).stdout.strip() == PARIS
        assert "equal answers" in ddpctl("test").stdout
        for host in ("node2", "node3"):
            listening = {line.split()[3] for line in cluster.on(host, "ss -Hltn").stdout.splitlines()}
            assert {each.rpartition(":")[0] for each in listening if not each.endswith(":22")} == {"127.0.0.1"}
        allowed = request(cluster, "node1", "/v1/completions", QUESTION, Origin="http://localhost:3000")
        assert allowed[::2] == [200, "http://localhost:3000"]
        assert request(cluster, "node1", "/v1/completions", QUESTION, Origin="http://localhost:3001")[0] == 403
        assert request(cluster, "node1", "/v1/completions", {"prompt": "word " * 600})[0] == 400
        with cluster.popen("forward", "--port", "0", cwd=project) as forward:
            try:
                url = forward.stdout.readline().strip()
                fetch = "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(sys.argv[1])"
                cluster.run(cluster.python, "-c", fetch, f"{url}/models", check=True)
            finally:
                forward.terminate()
    assert ddpctl("status", "--json", check=False).json()["state"] == "stopped"


def test_llama_cpp_puts_each_layer_where_the_plan_says(cluster, model):
    hosts = {**LAYERS, "node1": 'layers = 7\nenv = { LLAMA_ARG_LOG_VERBOSITY = "5" }'}
    with started(cluster, project_for(cluster, model, hosts=hosts)) as ddpctl:
        placed = dict(re.findall(r"layer +(\d+) assigned to device (\w+)", ddpctl("logs", "--rank", "0").stdout))
        assert list(placed.values()) == ["CPU"] * 7 + ["RPC0"] * 11 + ["RPC1"] * 13
        assert request(cluster, "node1", "/v1/completions", QUESTION, Origin="http://localhost:3000")[0] == 403


def test_a_large_tensor_is_sent_once_and_again_if_its_copy_was_cut_short(cluster, model):
    project = project_for(cluster, model)

    def counted():
        return sum(map(int, re.findall(r"^ *(?!lo)\w+: *(\d+)", cluster.on("node3", "cat /proc/net/dev").stdout, re.M)))

    def received():
        before = counted()
        with started(cluster, project) as ddpctl:
            assert ddpctl(*CAPITAL).stdout.strip() == PARIS
        return counted() - before

    received()
    (head,) = cluster.home("node3").glob(".ddpctl/models/*/*/*/rpc/*")
    whole, cached = head.stat().st_size, received()
    os.truncate(head, whole // 2)
    assert received() - cached > 0.9 * whole
    assert head.stat().st_size == whole


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_killed_worker_is_the_root_cause(cluster, model, is_busy):
    project = project_for(cluster, model)
    with started(cluster, project) as ddpctl:
        if is_busy:
            with cluster.popen("chat", "--temperature", "0", "Tell a very long story.", cwd=project) as chat:
                assert chat.stdout.read(1)
                os.kill(worker_on(cluster, "node2").pid, signal.SIGKILL)
                chat.communicate(timeout=60)
                assert chat.returncode
        else:
            os.kill(worker_on(cluster, "node2").pid, signal.SIGKILL)
        assert "rank 1 on node2 was killed by SIGKILL" in ddpctl("wait", check=False).output
        assert not [each for host in cluster.hosts for each in cluster.processes(host) if str(WITH_RPC) in each.command]


def test_a_restart_brings_the_model_back_after_a_worker_was_killed(cluster, model):
    with started(cluster, project_for(cluster, model, "[job]\nmax_restarts = 1")) as ddpctl:
        os.kill(worker_on(cluster, "node3").pid, signal.SIGKILL)

        def is_back():
            status = ddpctl("status", "--json", check=False).json()
            return status["attempt"] == 1 and status["api_healthy"]

        wait_until(is_back)
        wait_until(lambda: ddpctl(*CAPITAL, check=False).stdout.strip() == PARIS)


def test_serve_changes_the_model_only_once_the_new_one_is_accepted(cluster, model):
    project = project_for(cluster, model, hosts={"node1": "", "node2": ""})
    (project / "page.gguf").write_text("<html>")
    with started(cluster, project) as ddpctl:
        assert "is not a GGUF file" in ddpctl("serve", "page.gguf", check=False).stderr
        assert ddpctl(*CAPITAL).stdout.strip() == PARIS
        ddpctl("serve", str(model.parent))
        assert request(cluster, "node1", "/v1/models")[1]["data"][0]["id"] == str(model.parent)
