"""A GGUF model on conda-forge's llama.cpp, which has no RPC."""

import pytest

from tests.support.llama import PLAIN, hosts_file, loud_adapter, outline, programs, request, started

KEY = 'open,"sesame"-7'  # llama-server would take an unquoted one for two
CAPITAL = ("chat", "--temperature", "0", "--max-tokens", "12", "What is the capital of France?")


@pytest.fixture(scope="module")
def pair(make_cluster):
    return make_cluster(2)


def project_for(cluster, model, serve="", hosts=("node1",), folder=None):
    text = hosts_file(folder or programs(PLAIN), model, dict.fromkeys(hosts, ""), serve)
    return cluster.project({"hosts.toml": text})


def test_split_files_are_sent_once_and_served_with_the_settings(pair, model):
    settings = 'name = "smol"\nport = 8123\nmax_context = 512\nmax_batch = 2\n'
    project, env = project_for(pair, model.parent, settings), {"DDPCTL_API_KEY": KEY}

    def ask(path, key=KEY):
        return request(pair, "node1", path, port=8123, Authorization=f"Bearer {key}")

    def stored():
        return {path.name: path.stat().st_mtime_ns for path in pair.home("node1").glob(".ddpctl/models/*/*/*/*.gguf")}

    assert "node1: layers 0-29 of 30" in pair.ddpctl("plan", cwd=project, check=True).stderr
    assert not stored()
    with started(pair, project, env) as ddpctl:
        assert ddpctl("status", "--json").json()["api_healthy"]
        assert "Paris" in (answer := ddpctl(*CAPITAL).stdout)
        assert "equal answers" in ddpctl("test").stdout
        assert ask("/v1/models")[1]["data"][0]["id"] == "smol"
        facts = ask("/props")[1]
        assert (facts["total_slots"], facts["default_generation_settings"]["n_ctx"]) == (2, 512)
        assert [ask("/props", key)[0] for key in ("", "open")] == [401, 401]
        assert not [process for process in pair.processes("node1") if "sesame" in process.command]
        assert "sesame" not in ddpctl("logs").output + ddpctl("plan").output
    sent = stored()
    assert len(sent) == 2

    loud_adapter(project / "a,b.gguf")
    (project / "hosts.toml").write_text((project / "hosts.toml").read_text() + 'adapter = "a,b.gguf"\n')
    with started(pair, project) as ddpctl:
        assert "answers any web page" in ddpctl.start.stderr
        assert ddpctl(*CAPITAL).stdout != answer
    assert sent.items() < stored().items()


@pytest.mark.parametrize("verb", ["start", "doctor"])
def test_a_build_without_rpc_is_refused_for_two_hosts_before_anything_is_sent(pair, verb):
    project = project_for(pair, "tiny.gguf", hosts=pair.hosts)
    outline(project / "tiny.gguf")
    result = pair.ddpctl(verb, cwd=project)
    assert result.returncode and "is built without RPC" in " ".join(result.output.split()), result
    assert "-DGGML_RPC=ON" in result.output
    assert not list(pair.home("node1").glob(".ddpctl/models/*/tiny*"))


def test_a_host_without_llama_cpp_is_told_how_to_get_it(pair):
    project = project_for(pair, "tiny.gguf", folder="~/nowhere")
    outline(project / "tiny.gguf")
    result = pair.ddpctl("plan", cwd=project)
    assert result.returncode == 3
    assert "node1: a GGUF model needs llama.cpp, and llama-server is not in ~/nowhere" in result.stderr


def test_a_file_on_the_host_is_used_in_place_and_a_failure_to_load_it_is_explained(pair):
    outline(pair.home("node1") / "new.gguf", architecture="tomorrow")
    result = pair.ddpctl("start", cwd=project_for(pair, "~/new.gguf"))
    assert result.returncode == 1
    cause = result.stderr.partition("rank 0 on node1 exited with code 1")[2]
    assert "unknown model architecture: 'tomorrow'" in cause and "install a newer one" in cause, result
    assert not list(pair.home("node1").glob(".ddpctl/models/*/new*"))
