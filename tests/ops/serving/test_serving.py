"""[serve] on hosts that are reached by SSH, as a user drives it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pexpect
import pytest

from launcher.config.model import Host
from launcher.contract.facts import Python
from launcher.ops.cluster import Cluster
from launcher.ops.serving.workload import requirements, untested_versions
from tests.support.lab import CHECKOUT
from tests.support.models import REAL_MODEL, add_tokenizer, real_model, tiny_model
from tests.support.needs import need_module
from tests.support.sshd import free_port
from tests.support.waiting import wait_until

need_module("mlx_lm")
need_module("openai")

QUESTION = [{"role": "user", "content": "Say hello in Japanese, then name the capital of France."}]
ASK = """
import json, sys, openai
direct = openai.DefaultHttpxClient(trust_env=False)
client = openai.OpenAI(base_url=sys.argv[1], api_key="open-sesame-7", http_client=direct)
asked = dict(model=client.models.list().data[0].id, messages=json.loads(sys.argv[2]), temperature=0, max_tokens=24)
whole = client.chat.completions.create(**asked).choices[0].message.content
pieces = [chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**asked, stream=True)]
print(json.dumps([whole, "".join(pieces)]))
"""
KEY = {"DDPCTL_API_KEY": "open-sesame-7"}


@pytest.fixture(scope="module")
def pair(make_cluster):
    return make_cluster(2)


def project_for(cluster, model, serve="", first="", second=""):
    hosts = f"""
        [hosts.node1]
        {first}
        [hosts.node2]
        {second}
        [defaults]
        python = {json.dumps(cluster.python)}
        env = {{ OMP_NUM_THREADS = "1" }}
        [serve]
        model = {json.dumps(str(model))}
        dtype = "float32"
        {serve}
    """
    return cluster.project({"hosts.toml": hosts})


def with_tiny_model(project, folder="model", **settings):
    tiny_model("llama", project / folder, **settings)
    add_tokenizer(project / folder)
    return project


def greedy(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(answer, skip_special_tokens=True)


def weights_on(cluster, host, model):
    return {path.name: path for path in cluster.home(host).glob(f".ddpctl/models/*/{model}-*/*/model-*")}


@contextlib.contextmanager
def forwarding(cluster, project):
    with cluster.popen("forward", "--port", "0", cwd=project) as process:
        try:
            yield process.stdout.readline().strip()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0, process.stderr.read()
        finally:
            process.kill()


def ask(cluster, url):
    return cluster.run(sys.executable, "-c", ASK, url, json.dumps(QUESTION), check=True).json()


@pytest.mark.timeout(600)
def test_two_hosts_serve_a_real_model_with_the_greedy_text_of_transformers(pair, tmp_path):
    folder, project = Path(real_model()), project_for(pair, REAL_MODEL)
    # The lab has no way out: launch.sh makes its environment beforehand, and the model comes from the hub's cache.
    env = {"HF_HUB_CACHE": str(folder.parents[2]), "DDPCTL_VENV": str(tmp_path / "venv")}
    subprocess.run([CHECKOUT / "launch.sh", "--version"], env={**os.environ, **env}, check=True)

    def launch_sh(*words, check=True):
        return pair.run(CHECKOUT / "launch.sh", *words, cwd=project, env=env, check=check, timeout=400)

    try:
        assert "is up" in launch_sh("start").stderr
        status = launch_sh("status", "--json").json()
        assert (status["state"], status["api_healthy"], len(status["ranks"])) == ("running", True, 2)
        logs = launch_sh("logs").stdout
        assert "[node1:0] stage 0: layers 0-" in logs
        assert "-29 of 30, torch on cpu, float32" in logs
        assert "2 of 2 took part" in launch_sh("test").stdout
        with forwarding(pair, project) as url:
            assert ask(pair, url) == [greedy(folder)] * 2
    finally:
        launch_sh("stop")
    assert launch_sh("test", check=False).returncode == 1
    first, second = (weights_on(pair, host, "SmolLM2") for host in pair.hosts)
    assert first.keys() & second.keys() == {"model-embedding.safetensors", "model-shared.safetensors"}
    assert len(first.keys() | second.keys()) == 30 + 2


def test_the_example_serves_from_two_local_hosts(tmp_path):
    real_model()
    (tmp_path / "hosts.toml").write_text(
        (CHECKOUT / "scripts/serve/hosts.toml").read_text() + f"port = {free_port()}\n"
    )
    with Cluster(tmp_path / "hosts.toml") as cluster:
        try:
            assert cluster.start().api_healthy
            checkup = cluster.test()
        finally:
            cluster.stop()
    assert checkup.ok, checkup
    assert not Path(os.environ["DDPCTL_HOME"], "models").exists(), "a local host reads the hub's cache"


@pytest.fixture(scope="class")
def project(pair):
    """Torch and MLX, with a key. node1 has the model's folder already, and node2 is sent its part."""
    made = project_for(pair, "~/kept", 'listen = "0.0.0.0"', "layers = 2", 'engine = "mlx"')
    for home in (pair.controller_home, pair.home("node1")):
        with_tiny_model(home, "kept")
        for path in (home / "kept").iterdir():
            path.chmod(0o644)
    try:
        pair.ddpctl("start", cwd=made, env=KEY, check=True)
        yield made
    finally:
        pair.ddpctl("stop", cwd=made)


class TestARunningServer:
    def test_a_folder_on_a_host_is_used_in_place(self, pair, project):
        assert not weights_on(pair, "node1", "kept")
        layers = sorted(name for name in weights_on(pair, "node2", "kept") if "layer" in name)
        assert layers == [f"model-layer-00{number}.safetensors" for number in (2, 3, 4)]

    def test_another_machine_gets_answers_with_the_key_which_is_stored_nowhere(self, pair, project):
        address = pair.address("node1")
        assert ask(pair, f"http://{address}:8100/v1") == [greedy(pair.controller_home / "kept")] * 2
        assert "401" in pair.ddpctl("test", cwd=project).output
        assert not pair.on("node1", "grep -rl open-sesame-7 .ddpctl", check=False).stdout
        assert not any("open-sesame-7" in process.command for process in pair.processes("node1"))

    def test_forward_survives_a_lost_ssh_connection(self, pair, project):
        def sessions():
            return [
                process for process in pair.processes("node1") if "sshd" in process.command and "@" in process.command
            ]

        with forwarding(pair, project) as url:
            before = ask(pair, url)
            assert sessions()
            for process in sessions():
                process.kill()
            assert ask(pair, url) == before

    def test_chat_answers_a_message_or_piped_text(self, pair, project):
        words = ("chat", "--temperature=0", "--max-tokens=24")
        given = pair.ddpctl(*words, "--json", QUESTION[0]["content"], cwd=project, env=KEY, check=True)
        assert given.json()["answer"] == greedy(pair.controller_home / "kept")
        piped = pair.ddpctl(*words, input=QUESTION[0]["content"], cwd=project, env=KEY, check=True)
        assert set(piped.stdout.strip()) <= set(given.json()["answer"])
        assert piped.stdout.strip()
        assert not any(character < " " and character not in "\t\n" for character in piped.stdout)

    def test_a_terminal_chat_goes_on_after_an_error_and_leaves_on_ctrl_d(self, pair, project):
        program, *words = pair.command(sys.executable, "-m", "launcher", "chat", "--max-tokens=4")
        environment = pair.environment({**KEY, "TERM": "dumb"})
        with pexpect.spawn(program, words, cwd=project, env=environment, timeout=120) as terminal:
            shown = []
            for typed in ("x" * 600, "/clear", "hello"):
                terminal.expect_exact("\n> ")
                shown.append(terminal.before)
                terminal.sendline(typed)
            terminal.expect_exact("\n> ")
            assert b"maximum context length is 512" in shown[1]
            assert terminal.before.removeprefix(b"hello").strip()
            assert b"error" not in terminal.before
            terminal.sendeof()
            terminal.expect(pexpect.EOF)
        assert terminal.exitstatus == 0

    def test_a_dead_stage_is_named_as_the_cause(self, pair, project):
        (stage,) = [process for process in pair.processes("node2") if "launcher.serve" in process.command]
        stage.kill()
        wait_until(lambda: pair.ddpctl("status", "--json", cwd=project).json()["state"] == "failed", "the job to fail")
        assert pair.ddpctl("status", "--json", cwd=project).json()["cause"]["host"] == "node2"
        assert "is not running" in pair.ddpctl("chat", "hello", cwd=project).stderr


@pytest.mark.parametrize(
    ("model", "serve", "settings", "code", "words"),
    [
        ("refused", 'listen = "0.0.0.0"', {}, 2, "needs an API key"),
        ("refused", "max_context = 10_000_000", {"max_position_embeddings": 10**7, "head_dim": 8192}, 3, "would need"),
        ("refused", "", {"model_type": "gemma3n_text"}, 3, "not known to split"),
        ("/nowhere", "", {}, 3, "node1, node2: the model's folder /nowhere is neither"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_before_anything_is_sent(pair, model, serve, settings, code, words):
    project = with_tiny_model(project_for(pair, model, serve), "refused")
    config = project / "refused/config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **settings}))
    result = pair.ddpctl("start", cwd=project, env={"DDPCTL_API_KEY": ""})
    assert (result.returncode, words in result.stderr) == (code, True), result
    assert not weights_on(pair, "node1", "refused")


def test_the_example_of_an_own_server_passes_the_test(pair):
    example = CHECKOUT / "scripts/own_server"
    hosts = (example / "hosts.toml").read_text().replace('"local"', '"node1"', 1).replace('"local"', '"node2"')
    hosts = hosts.replace(REAL_MODEL, "model").replace("procs = 1", f"procs = 1\npython = {json.dumps(pair.python)}")
    scripts = {path.name: path.read_bytes() for path in example.glob("*.py")}
    project = with_tiny_model(pair.project({"hosts.toml": hosts, **scripts}))
    try:
        pair.ddpctl("start", cwd=project, check=True)
        assert pair.ddpctl("test", "--json", cwd=project, check=True).json()["ok"]
        assert "rank 1 answered a request" in pair.ddpctl("logs", cwd=project).stdout
    finally:
        pair.ddpctl("stop", cwd=project)


def test_hosts_get_the_versions_that_are_tested_and_are_warned_of_others():
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    host, identity = Host("a", "a", engine="mlx"), SimpleNamespace(family="linux")
    assert set(requirements(host, identity)) <= {spec.partition(";")[0] for specs in extras.values() for spec in specs}
    survey = SimpleNamespace(identity=identity, python=Python("python", "3.12", {"mlx_lm": "0.1", "torch": "2.0"}))
    assert [finding.message.partition(",")[0] for finding in untested_versions(host, survey)] == ["mlx-lm is 0.1"]
