import tomllib

import pytest

from tests.support import setups
from tests.support.setups import seen

UV_PROJECT = '[project]\nname = "demo"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["alpha"]\n[tool.uv]\n'


def written(project):
    return tomllib.loads((project / "hosts.toml").read_text())


def test_a_new_user_gets_from_three_bare_hosts_to_a_running_job(make_cluster):
    cluster = make_cluster(3)
    requirements = "--no-index\n--find-links wheels\ntorch==2.13.0\n"
    project = cluster.project({"train.py": setups.ALL_REDUCE, "requirements.txt": requirements})
    setups.torch_wheel(project / "wheels")
    for host in cluster.hosts:  # the venv's base has to be the Python that the real torch was built for
        cluster.on(host, f'mkdir bin; ln -s "$(realpath {cluster.python})" bin/python3')
        setups.at_login(cluster, host, "PATH=~/bin:$PATH; export OMP_NUM_THREADS=1")

    cluster.ddpctl("init", "node1", "node2", "node3", cwd=project, check=True)
    ranks = seen(cluster.ddpctl("run", "train.py", cwd=project))

    assert written(project) == {
        "hosts": cluster.hosts,
        "job": {"script": "train.py", "requirements": "requirements.txt"},
    }
    assert [ranks[host]["sum"] for host in cluster.hosts] == [6, 6, 6]
    assert all("/.ddpctl/envs/" in rank["python"] for rank in ranks.values())


def test_a_uv_project_gets_uv_sync_and_runs_in_its_venv(make_cluster):
    cluster = make_cluster(1)
    setups.give_uv(cluster, 1)
    pyproject = UV_PROJECT + 'no-index = true\nfind-links = ["wheels"]\npython-downloads = "never"\n'
    project = cluster.project({"pyproject.toml": pyproject, "main.py": setups.SHOW + "    import alpha\n"})
    setups.wheel(project / "wheels", "alpha")
    cluster.ddpctl("init", "node1", cwd=project, check=True)
    assert written(project)["job"] == {"script": "main.py", "setup": ["uv", "sync"]}
    assert seen(cluster.ddpctl("run", cwd=project))["node1"]["python"].endswith(f"/{project.name}/.venv/bin/python")


def test_a_uv_project_on_hosts_without_uv_uses_its_requirements_or_warns(cluster):
    init = ("init", "--python", setups.PLAIN_PYTHON, "node1")  # the tests' own Python has a uv beside it
    project = cluster.project({"pyproject.toml": UV_PROJECT, "requirements.txt": "alpha"})
    cluster.ddpctl(*init, cwd=project, check=True)
    assert written(project)["job"] == {"requirements": "requirements.txt"}
    result = cluster.ddpctl(*init, cwd=cluster.project({"pyproject.toml": UV_PROJECT}), check=True)
    assert "warning: node1: this is a uv project, but there is no uv" in result.stderr


def test_a_python_without_torch_is_written_with_a_warning(cluster):
    project = cluster.project({})
    result = cluster.ddpctl("init", "node[1-2]", "--python", setups.PLAIN_PYTHON, "--json", cwd=project, check=True)
    assert written(project) == {"hosts": ["node1", "node2"], "defaults": {"python": setups.PLAIN_PYTHON}}
    assert [(host["name"], host["torch"]) for host in result.json()["hosts"]] == [("node1", None), ("node2", None)]
    assert "warning: node1, node2: /usr/bin/python3 has no torch" in result.stderr


def test_another_launchers_hostfile_gives_the_same_ranks(cluster):
    project = cluster.project({"hostfile": "node2 slots=2\nnode1 slots=1\n", "train.py": ""})
    cluster.ddpctl("init", "--from", "hostfile", cwd=project, check=True)
    plan = cluster.ddpctl("plan", "--json", cwd=project, check=True).json()
    assert [rank["host"] for rank in plan["ranks"]] == ["node2", "node2", "node1"]


def test_an_existing_file_is_never_replaced(cluster):
    project = cluster.project({"hosts.toml": "mine"})
    result = cluster.ddpctl("init", "node1", cwd=project)
    assert (result.returncode, (project / "hosts.toml").read_text()) == (2, "mine")
    assert "exists already" in result.stderr


def test_a_host_that_refuses_leaves_no_file_unless_checks_are_off(cluster):
    project = cluster.project({})
    result = cluster.ddpctl("init", "node1", "node2:2299", cwd=project)
    assert (result.returncode, list(project.iterdir())) == (3, [])
    assert "error: node2: " in result.stderr
    cluster.ddpctl("init", "--no-check", "node1", "node2:2299", "-c", "other.toml", cwd=project, check=True)
    assert tomllib.loads((project / "other.toml").read_text()) == {"hosts": ["node1", "node2:2299"]}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((), "no hosts are given"),
        (("node1", "--from", "hostfile"), "both hosts and --from"),
        (("--from", "absent"), "absent"),
        (("node1", "node1"), "listed twice"),
        (("a b;c",), "is not a host"),
        (("node1", "--name", "a/b"), "--name"),
        (("node1", "-c", "absent/hosts.toml"), "there is no folder"),
    ],
)
def test_bad_usage_is_explained_and_writes_nothing(cluster, args, cause):
    project = cluster.project({})
    result = cluster.ddpctl("init", *args, cwd=project)
    assert (result.returncode, list(project.iterdir())) == (2, [])
    assert cause in result.stderr
