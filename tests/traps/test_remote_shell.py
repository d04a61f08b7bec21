"""The shell that sshd starts is not the user's terminal."""

import json

import pytest

from tests.support import setups
from tests.support.needs import need_program
from tests.support.setups import PLAIN_PYTHON, SHOW, plain_project, seen

AWKWARD = [
    "two words",
    "it's",
    '"quoted"',
    "$(id)",
    "`id`",
    "64(x2)",
    '{"a": [1, 2]}',
    "a\nb",
    "é",
    "*",
    "!x",
    "",
    "\\",
]


@pytest.fixture
def host(make_cluster):
    return make_cluster(1)


def test_text_that_a_start_up_file_prints_ends_up_nowhere(make_cluster):
    cluster = make_cluster(2)
    for name in cluster.hosts:
        setups.at_login(cluster, name, "echo Welcome to 10.1.1.1; echo mind the quota >&2; printf 'no newline'")
    assert "Welcome" in cluster.run("ssh", "node1", "true").stdout
    result = cluster.ddpctl("run", cwd=plain_project(cluster))
    assert [rank["env"]["MASTER_ADDR"] for rank in seen(result).values()] == [cluster.address(1)] * 2
    assert "Welcome" not in result.output


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "tcsh"])
def test_arguments_values_and_paths_arrive_unchanged_under_any_login_shell(make_cluster, shell):
    cluster = make_cluster(1, shell=need_program(shell))
    workdir, script = "a b/it's $(id) é", 'my "job" (x2).py'
    env = ", ".join(f"V{index} = {json.dumps(value)}" for index, value in enumerate(AWKWARD))
    settings = f"workdir = {json.dumps(workdir)}\nenv = {{ {env} }}"
    project = plain_project(cluster, settings, files={script: SHOW})
    rank = seen(cluster.ddpctl("run", script, *AWKWARD, cwd=project))["node1"]
    assert rank["argv"] == AWKWARD
    assert [rank["env"][f"V{index}"] for index in range(len(AWKWARD))] == AWKWARD
    assert (cluster.home(1) / workdir / script).exists()


@pytest.mark.parametrize("folder", [".local/bin", ".cargo/bin"])
def test_uv_is_found_off_the_path_and_run_by_its_absolute_path(host, folder):
    setups.give_uv(host, 1, folder)
    assert host.run("ssh", "node1", "command -v uv").returncode != 0
    text = f'hosts = ["node1"]\n[defaults]\npython = "{PLAIN_PYTHON}"\n[job]\ncommand = ["uv", "--version"]'
    project = host.project({"hosts.toml": text})
    assert host.ddpctl("plan", "--json", cwd=project).json()["ranks"][0]["command"][0].endswith(f"/{folder}/uv")
    assert host.ddpctl("run", cwd=project, check=True).stdout.startswith("[node1:0] uv ")


def make_venv(cluster, folder):
    """With a torch that is only a name, which is all that the search looks at."""
    cluster.on(1, f"{PLAIN_PYTHON} -m venv --without-pip {folder} && cd {folder}/lib/*/site-packages && mkdir torch")
    cluster.on(1, f"cd {folder}/lib/*/site-packages && touch torch/__init__.py")


@pytest.mark.parametrize("folder", ["venv", ".virtualenvs/ml", "miniconda3/envs/ml", "ddpctl/mine/.venv"])
def test_the_python_that_has_torch_is_found_off_the_path(host, folder):
    host.on(1, "mount -t tmpfs none /opt", root=True)  # where the tests' own torch may be
    make_venv(host, folder)
    project = host.project({"job.py": SHOW + "    import torch\n"}, name="mine")
    python = seen(host.ddpctl("run", "-H", "node1", "job.py", cwd=project))["node1"]["python"]
    assert python.startswith(f"/home/user1/{folder}/bin/python")


def test_a_rank_finds_the_tools_of_its_venv(host):
    make_venv(host, "venv")
    host.on(1, "printf '#!/bin/sh\\necho the venv ninja\\n' > venv/bin/ninja && chmod +x venv/bin/ninja")
    project = host.project({"job.py": "import subprocess; subprocess.run(['ninja'], check=True)"})
    result = host.ddpctl("run", "-H", "node1", "--python", "~/venv/bin/python", "job.py", cwd=project, check=True)
    assert result.stdout == "[node1:0] the venv ninja\n"


def test_only_the_listed_secrets_leave_the_controller(host):
    script = """
        import json, os
        print("saw", json.dumps({name: len(os.environ.get(name, "")) for name in ("LISTED", "UNLISTED")}))
    """
    project = plain_project(host, script=script, job='secrets = ["LISTED"]')
    result = host.ddpctl("run", cwd=project, env={"LISTED": "123456789", "UNLISTED": "987654321"})
    assert seen(result)["node1"] == {"LISTED": 9, "UNLISTED": 0}
