"""ddpctl as users get it. These download the controller's dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.cluster import run
from tests.support.jobs import ONE_THREAD, REPORT, reports
from tests.support.lab import CHECKOUT
from tests.support.needs import TOOLS, need_full_suite, need_module, need_program

need_full_suite("a package index")

pytestmark = pytest.mark.timeout(900)
OUTSIDE = {"PYTHONPATH": ""}


def tool(name):
    return need_program(name, sysconfig.get_path("scripts"))


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository with what the checkout holds now, committed or not."""
    folder, git = tmp_path_factory.mktemp("with space") / "ddpctl", need_program("git")
    listed = run(
        [git, "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=CHECKOUT, text=True, check=True
    )
    for name in filter(None, listed.stdout.split("\0")):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(CHECKOUT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        run([git, *words], cwd=folder, check=True)
    return folder


def source_for(kind, clone, folder):
    if kind == "git":
        return f"git+{clone.as_uri()}"
    run([tool("uv"), "build", "--quiet", "--out-dir", folder, clone], check=True, timeout=600)  # by way of the sdist
    return next(folder.glob("*.whl"))


def install(installer, source, folder):
    if installer == "pip":
        run([sys.executable, "-m", "venv", folder], check=True)
        run([folder / "bin/python", "-m", "pip", "install", "--quiet", source], check=True, timeout=600)
    else:
        env = {**os.environ, "UV_TOOL_DIR": str(folder / "tools"), "UV_TOOL_BIN_DIR": str(folder / "bin")}
        run([tool("uv"), "tool", "install", "--python", sys.executable, source], env=env, check=True, timeout=600)
    return folder / "bin/ddpctl"


@pytest.mark.parametrize(
    ("installer", "kind"),
    [
        ("uv", "wheel"),
        pytest.param("pip", "git", marks=pytest.mark.long),
        pytest.param("uv", "git", marks=pytest.mark.long),
        pytest.param("pip", "wheel", marks=pytest.mark.long),
    ],
)
def test_an_install_runs_the_demo_a_remote_job_and_the_server(cluster, clone, tmp_path, installer, kind):
    need_module("transformers")
    from tests.support.models import add_tokenizer, tiny_model

    command = install(installer, source_for(kind, clone, tmp_path / "dist"), tmp_path / "installed")
    serving = cluster.hosts_file(f'{ONE_THREAD}[serve]\nmodel = "model"', hosts=["node1", "node2"])
    server, job = cluster.project({"hosts.toml": serving}), cluster.project({"job.py": REPORT})
    tiny_model("llama", server / "model")
    add_tokenizer(server / "model")

    def ddpctl(project, *words):
        return cluster.run(command, *words, cwd=project, env=OUTSIDE, check=True, timeout=400)

    assert "[right:1] step 100" in ddpctl(job, "demo", "--python", cluster.python).stdout
    assert len(reports(ddpctl(job, "run", "-H", "node1,node2", "job.py"))) == 2
    try:
        ddpctl(server, "start")
        assert ddpctl(server, "test", "--json").json()["ok"]
    finally:
        ddpctl(server, "stop")


@pytest.mark.long
def test_an_install_without_torch_gets_one_for_the_demo(clone, tmp_path):
    command = install("pip", source_for("git", clone, tmp_path), tmp_path / "installed")

    result = run([command, "demo"], cwd=tmp_path, text=True, check=True, timeout=800)

    assert "[right:1] step 100" in result.stdout
    assert not list((tmp_path / "installed").rglob(".ddpctl")), "nothing is written into the installed package"


@pytest.mark.long
def test_launch_sh_demo_works_from_a_fresh_clone(clone, tmp_path):
    run(["git", "clone", "-q", clone, tmp_path / "fresh"], check=True)
    env = {name: value for name, value in os.environ.items() if name != "DDPCTL_VENV"}

    result = run(["./launch.sh", "demo"], cwd=tmp_path / "fresh", env=env, text=True, check=True, timeout=800)

    assert "[right:1] step 100" in result.stdout
    assert run(["git", "status", "--short"], cwd=tmp_path / "fresh", text=True).stdout == ""


def bare_machine(folder, **programs):
    """An environment whose PATH has the few POSIX tools that launch.sh may use, and no Python."""
    (folder / "bin").mkdir()
    tools = {name: shutil.which(name) for name in ("cat", "cksum", "dirname", "readlink", "tee")}
    for name, path in {**tools, **programs}.items():
        (folder / "bin" / name).symlink_to(path)
    return {**os.environ, "PATH": str(folder / "bin"), "HOME": str(folder), "DDPCTL_VENV": str(folder / "venv")}


def without_usual_places(clone, folder):
    """launch.sh also looks in two fixed folders, where this machine may have a Python or uv."""
    copy = clone / f"launch-{folder.name}.sh"
    copy.write_text((clone / "launch.sh").read_text().replace("/usr/local/", "/no/").replace("/opt/homebrew/", "/no/"))
    return copy


# bash 3.2 itself is not to be had. dash has none of bash's later features, nor most of the earlier ones.
@pytest.mark.parametrize("shell", ["bash", "dash"])
def test_launch_sh_says_how_to_get_a_python(clone, tmp_path, shell):
    result = run(
        [need_program(shell), without_usual_places(clone, tmp_path), "status"], env=bare_machine(tmp_path), text=True
    )

    assert result.returncode == 2
    assert "needs Python 3.11 or later" in result.stderr and "brew install python" in result.stderr


def test_launch_sh_prefers_a_python_that_the_demos_torch_has_wheels_for(clone, tmp_path):
    newest = need_program("python3.15", TOOLS / "pythons/3.15/bin")
    env = bare_machine(tmp_path, **{"python3": newest, "python3.11": os.path.realpath(sys.executable)})
    # With no index, the install fails once the venv is made.
    run([need_program("dash"), without_usual_places(clone, tmp_path), "status"], env={**env, "PIP_NO_INDEX": "1"})

    assert f"version = {sys.version.split()[0]}" in (tmp_path / "venv/pyvenv.cfg").read_text()


def test_launch_sh_makes_its_environment_once_with_uv_and_then_is_ddpctl(clone, tmp_path):
    env = {**bare_machine(tmp_path, uv=tool("uv")), "UV_PYTHON_DOWNLOADS": "never"}
    (tmp_path / "bin/python").symlink_to(os.path.realpath(sys.executable))  # a name that only uv looks for
    (tmp_path / "link").symlink_to(without_usual_places(clone, tmp_path))
    (tmp_path / "job.py").write_text("import sys; print(sys.argv[1]); sys.exit(5)")

    def launch(*words):
        argv = [need_program("dash"), tmp_path / "link", *words]
        return subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)

    first, second = launch("--version"), launch("run", "-H", "local", "job.py", "two words")

    assert first.stdout.startswith("ddpctl ") and "installing" in first.stderr, first
    assert (second.returncode, second.stdout) == (5, "[local:0] two words\n")
    assert "installing" not in second.stderr
