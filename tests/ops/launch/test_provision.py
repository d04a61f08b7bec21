"""`requirements` and `setup`, with real pip and uv and local wheels."""

import json
import os
import signal
import sys
import sysconfig
from pathlib import Path

import pytest

from launcher.config.model import Config, Host, Job
from launcher.ops.context import Context
from launcher.ops.launch import provision
from launcher.remote.fleet import Fleet
from tests.support import setups
from tests.support.needs import need_program
from tests.support.setups import PLAIN_PYTHON, seen
from tests.support.waiting import wait_until

JOB = """
    import json, sys, alpha
    print("saw", json.dumps({"alpha": alpha.VERSION, "python": sys.executable}))
"""
OFFLINE = 'PIP_NO_INDEX = "1", PIP_FIND_LINKS = "wheels", UV_OFFLINE = "1", UV_FIND_LINKS = "wheels"'
# A project whose build says that it has begun, and then waits for as long as there is a file called "hold".
SLOW_BUILD = {
    "slow/pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "slow/backend.py": """
        import os, shutil, time

        def build_wheel(folder, *args, **settings):
            open(os.path.expanduser("~/building"), "w").close()
            while os.path.exists(os.path.expanduser("~/hold")):
                time.sleep(0.05)
            return os.path.basename(shutil.copy("../wheels/alpha-1.0-py3-none-any.whl", folder))
    """,
}


@pytest.fixture(scope="module")
def cluster(make_cluster):
    """node1 has uv, and node2 only pip."""
    need_program(PLAIN_PYTHON)
    made = make_cluster(2)
    setups.give_uv(made, "node1")
    return made


def project_with(cluster, requirements="alpha==1.0", *, hosts=("node1",), job="", files=None, head=""):
    settings = f'script = "job.py"\nrequirements = "requirements.txt"\nenv = {{ {OFFLINE} }}\n{job}'
    text = f"hosts = {json.dumps(hosts)}\n{head}\n[job]\n{settings}"
    project = cluster.project({"hosts.toml": text, "job.py": JOB, "requirements.txt": requirements, **(files or {})})
    for version in ("1.0", "2.0"):
        setups.wheel(project / "wheels", "alpha", version)
    return project


def venvs(cluster, host, project):
    return sorted(
        path for path in (cluster.home(host) / "ddpctl" / project.name).glob(".ddpctl/envs/*") if path.is_dir()
    )


def installer(cluster, host, project):
    (venv,) = venvs(cluster, host, project)
    return next(venv.glob("lib/*/site-packages/alpha-*.dist-info/INSTALLER")).read_text().strip()


def test_each_host_builds_a_venv_with_uv_or_else_pip_and_the_next_run_reuses_it(cluster):
    project = project_with(cluster, hosts=cluster.hosts)
    first, second = (cluster.ddpctl("run", cwd=project) for _ in range(2))
    assert [rank["alpha"] for rank in seen(first).values()] == ["1.0", "1.0"]
    assert [installer(cluster, host, project) for host in cluster.hosts] == ["uv", "pip"]
    assert "installed requirements.txt on 2 hosts" in first.stderr
    assert seen(second) == seen(first)
    assert "install" not in second.stderr


def test_a_change_in_a_nested_file_replaces_the_venv(cluster):
    project = project_with(cluster, "-r more/base.txt", files={"more/base.txt": "alpha==1.0"})
    assert seen(cluster.ddpctl("run", cwd=project))["node1"]["alpha"] == "1.0"
    (project / "more/base.txt").write_text("alpha==2.0")
    assert seen(cluster.ddpctl("run", cwd=project))["node1"]["alpha"] == "2.0"
    assert len(venvs(cluster, "node1", project)) == 1


def test_a_failed_install_shows_each_installers_own_error_and_leaves_no_venv(cluster):
    project = project_with(cluster, "alpha==9.9", hosts=cluster.hosts)
    result = cluster.ddpctl("run", cwd=project)
    assert result.returncode == 3
    assert "node1: installing requirements.txt with uv failed" in result.stderr
    assert "No solution found" in result.stderr
    assert "No matching distribution found for alpha==9.9" in result.stderr
    assert venvs(cluster, "node1", project) == venvs(cluster, "node2", project) == []


@pytest.mark.parametrize("victim", ["controller", "agent"])
def test_an_interrupted_install_dies_and_is_not_reused(cluster, victim):
    project = project_with(cluster, "./slow", files=SLOW_BUILD)
    cluster.on("node1", "rm -f building; touch hold")
    with cluster.popen("run", cwd=project) as controller:
        wait_until((cluster.home("node1") / "building").exists, "the build to begin")
        if victim == "agent":
            (agent,) = (each for each in cluster.processes("node1") if "DDPCTL-BOOT" in each.command)
            agent.kill()
        else:
            controller.send_signal(signal.SIGINT)
        assert controller.wait(60) != 0
    wait_until(lambda: not cluster.processes("node1"), "the installer to end")
    cluster.on("node1", "rm hold")
    again = cluster.ddpctl("run", cwd=project)
    assert seen(again)["node1"]["alpha"] == "1.0"
    assert "installing requirements.txt" in again.stderr


def test_a_python_without_ensurepip_borrows_a_pip_or_says_what_to_install(make_cluster):
    cluster = make_cluster(1)
    where = "import ensurepip, pip; print(ensurepip.__path__[0], pip.__path__[0])"
    ensurepip, pip = cluster.on(1, f"{PLAIN_PYTHON} -c '{where}'").stdout.split()
    cluster.on(1, f"mount -t tmpfs none {ensurepip}", root=True)
    project = project_with(cluster)
    assert seen(cluster.ddpctl("run", cwd=project))["node1"]["alpha"] == "1.0"

    for folder in (f"{pip}/..", sysconfig.get_path("purelib"), "/opt", "/usr/local"):
        cluster.on(1, f"mount -t tmpfs none {folder}", root=True)
    result = cluster.ddpctl("run", cwd=project_with(cluster))
    assert result.returncode == 3
    assert "has no ensurepip" in result.stderr
    assert "apt install python3-venv" in result.stderr


def test_requirements_that_lack_what_the_script_imports_are_named(cluster):
    result = cluster.ddpctl("run", cwd=project_with(cluster, files={"job.py": "import torch"}))
    assert result.returncode == 3
    assert "the job needs torch, which requirements.txt does not bring" in result.stderr


@pytest.mark.parametrize("verb", ["run", "plan"])
def test_a_missing_requirements_file_is_named(cluster, verb):
    project = project_with(cluster)
    (project / "requirements.txt").unlink()
    result = cluster.ddpctl(verb, cwd=project)
    assert result.returncode in (2, 3)
    assert "there is no requirements.txt in" in result.stderr


def test_setup_runs_after_the_install_with_the_jobs_env_and_secrets(cluster):
    prepare = """
        import os, alpha
        with open("made.txt", "w") as file:
            print(alpha.VERSION, os.environ["UV_OFFLINE"], os.environ["TOKEN"], file=file)
    """
    job = 'setup = ["python", "prepare.py"]\nsecrets = ["TOKEN"]'
    project = project_with(cluster, job=job, files={"prepare.py": prepare})
    seen(cluster.ddpctl("run", cwd=project, env={"TOKEN": "open-sesame"}))
    assert (cluster.home("node1") / "ddpctl" / project.name / "made.txt").read_text() == "1.0 1 open-sesame\n"


def test_a_failed_setup_shows_its_output_without_the_secret_and_starts_nothing(cluster):
    job = 'setup = ["sh", "-c", "echo refused $TOKEN >&2; exit 4"]\nsecrets = ["TOKEN"]'
    project = setups.plain_project(cluster, job=job)
    result = cluster.ddpctl("run", cwd=project, env={"TOKEN": "open-sesame"})
    assert (result.returncode, result.stdout) == (3, "")
    assert "failed with exit code 4:\n    refused " in result.stderr
    log = (cluster.home("node1") / "ddpctl" / project.name / ".ddpctl/setup.log").read_text()
    assert "refused" in log
    assert "open-sesame" not in result.stderr + log


def test_a_setup_program_that_is_not_there_is_named(cluster):
    result = cluster.ddpctl("run", cwd=setups.plain_project(cluster, job='setup = ["uv", "--version"]'))
    assert result.returncode == 3
    assert "error: node2: setup: uv is not on PATH" in result.stderr


def test_plan_exec_and_test_find_the_venv_and_neither_install_nor_run_setup(cluster):
    job, head = 'setup = ["sh", "-c", "echo once >> ~/setups"]', f'[defaults]\npython = "{cluster.python}"'
    project = project_with(cluster, "alpha==1.0\ntorch", job=job, head=head)
    setups.torch_wheel(project / "wheels")
    before = cluster.ddpctl("plan", "--json", cwd=project, check=True)
    assert "not set up yet" in before.stderr
    assert "not set up yet" in cluster.ddpctl("test", cwd=project).stderr
    assert not (cluster.home("node1") / "ddpctl" / project.name).exists()

    python = seen(cluster.ddpctl("run", cwd=project))["node1"]["python"]
    after = cluster.ddpctl("plan", "--json", cwd=project, check=True)
    assert [plan.json()["ranks"][0]["command"][0] for plan in (before, after)] == [python, python]
    assert after.stderr == ""
    assert (
        python in cluster.ddpctl("exec", "--", "python", "-c", "import sys; print(sys.executable)", cwd=project).stdout
    )
    assert cluster.ddpctl("test", "--json", cwd=project).json()["ok"]
    assert (cluster.home("node1") / "setups").read_text() == "once\n"


def test_a_list_of_packages_is_built_only_where_no_python_has_them(tmp_path):
    setups.wheel(tmp_path / "wheels", "alpha")
    env = {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(tmp_path / "wheels"), "UV_NO_CACHE": "1"}
    uv = Path(need_program("uv", Path(sys.executable).parent))  # pip would ask an index
    env["PATH"] = f"{uv.parent}{os.pathsep}{os.environ['PATH']}"
    hosts = (Host("has", "local", env=env), Host("lacks", "local", env=env), Host("own", "local", python="/x"))
    packages = {"has": [f"pytest=={pytest.__version__}"], "lacks": ["alpha==1.0"], "own": ["alpha==1.0"]}
    fleet = Fleet(hosts)
    try:
        context = Context(Config(tmp_path, hosts, Job("served")), fleet, lambda event: None)
        recipes = provision.package_recipes(context, hosts, dict.fromkeys(packages, ()), packages)
        found = provision.install(context, hosts, recipes, "the packages")
        assert provision.find(context, hosts, recipes) == found
    finally:
        fleet.close()
    assert found.keys() == {"has", "lacks"}
    assert "/envs/" not in found["has"].python
    assert list(Path(found["lacks"].python).parents[1].glob("lib/*/site-packages/alpha.py"))
