"""What works at a user's desk, run on local hosts."""

import json
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.local import TWO_HOSTS, LocalProject
from tests.support.needs import need_program

pytestmark = pytest.mark.slow

ONE_HOST = 'hosts = ["local"]\n[defaults]\n'
SHOW = "import os, sys; print(*(os.getenv(name) for name in sys.argv[1:]))"
KILLED_CHILD = """
    import multiprocessing, os
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: os.kill(os.getpid(), 9))
    child.start()
    theirs.close()
    ours.recv()
"""


def make_venv(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": folder}))


def test_a_shell_script_runs_from_a_subfolder_and_the_launch_line_shows_it(tmp_path):
    project = LocalProject(tmp_path, {"sub/go.sh": 'echo "$NODE_RANK $A $(cat "$1")"', "sub/in.txt": "read"})
    result = project.ddpctl("run", "--env", "A=$b c", "go.sh", "in.txt", cwd="sub", check=True)
    assert sorted(result.stdout.splitlines()) == ["[local-2:1] 1 $b c read", "[local:0] 0 $b c read"]
    assert ": bash sub/go.sh sub/in.txt\n" in result.stderr
    assert "did you mean sub/go.sh?" in project.ddpctl("run", "sub/og.sh").stderr


@pytest.mark.parametrize("option", ["'--local_rank', required=True", "'--local-rank', default=-1"])
def test_a_parser_that_has_local_rank_gets_it(tmp_path, option):
    script = f"import argparse as a; p = a.ArgumentParser(); p.add_argument({option}); print(p.parse_args().local_rank)"
    result = LocalProject(tmp_path, {"t.py": script}, ONE_HOST).ddpctl("run", "--procs", "2", "-m", "t", check=True)
    assert sorted(result.stdout.splitlines()) == ["[local:0] 0", "[local:1] 1"]


@pytest.mark.parametrize("kind", ["pth", "finder", "compiled", "copied"])
def test_the_projects_own_package_is_imported_or_the_other_copy_is_named(tmp_path, kind):
    python, site = make_venv(tmp_path / "venv")
    other = site if kind == "copied" else tmp_path / "clone/src"
    (other / "pkg").mkdir(parents=True)
    (other / "pkg/__init__.py").write_text("print('old')")
    if kind == "compiled":
        (other / "pkg/fast.so").touch()
    (site / "pkg.pth").write_text("import __editable___pkg_finder" if kind == "finder" else str(other))
    (site / "__editable___pkg_finder.py").write_text(
        f"import sys, importlib.util as u\nMAPPING = {{'pkg': {str(other / 'pkg')!r}}}\nclass F:\n"
        "  def find_spec(n, *_):\n"
        "    return u.spec_from_file_location(n, MAPPING[n] + '/__init__.py') if n in MAPPING else None\n"
        "sys.meta_path.append(F)"
    )
    files = {"src/pkg/__init__.py": "print('new')", "t.py": "import pkg", "pyproject.toml": ""}
    out = LocalProject(tmp_path, files, ONE_HOST).ddpctl("run", "--python", python, "t.py", check=True).stdout
    works = kind in ("pth", "finder")
    assert f"] {'new' if works else 'old'}\n" in out and str(other) in out and ("warning" in out) != works


def test_a_conda_environment_is_activated_for_ranks_and_exec(tmp_path):
    python, _ = make_venv(tmp_path / "ml")
    files = {
        "../ml/conda-meta/state": json.dumps({"env_vars": {"A": "state", "C": "state"}}),
        "../ml/etc/conda/activate.d/lib.sh": 'echo noise; export B="$CONDA_PREFIX/lib"; false',
        "t.py": SHOW,
    }
    project = LocalProject(tmp_path, files, f'{ONE_HOST}python = "{python}"\nenv = {{ C = "env" }}')
    for words in (["run"], ["exec", "python"]):
        assert f"state {tmp_path}/ml/lib env\n" in project.ddpctl(*words, "t.py", "A", "B", "C", check=True).stdout


def test_activate_gives_its_variables_and_its_python_and_they_are_not_stored(tmp_path):
    python, _ = make_venv(tmp_path / "other")
    files = {"t.py": SHOW + "; print(sys.executable)", "env.sh": "export TOKEN=hunter$((1 + 1))"}
    hosts = f'{ONE_HOST}activate = "source env.sh && . ../other/bin/activate"\n'
    hosts += '[job]\nsetup = ["sh", "-c", "echo $TOKEN >s"]'
    project = LocalProject(tmp_path, files, hosts)
    assert project.ddpctl("run", "t.py", "TOKEN", check=True).stdout == f"[local:0] hunter2\n[local:0] {python}\n"
    assert (project.path / "s").read_text() == "hunter2\n"
    assert not any("hunter2" in path.read_text() for path in (tmp_path / "state").rglob("*.json*"))


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ('activate = "echo no such module >&2; (exit 4)"', ["exited with code 4", "no such module"]),
        ('prefix = ["sh", "-c", "echo no such image >&2; exit 5"]', ["exited with code 5: no such image"]),
        ('prefix = ["nowhere"]', ["prefix: nowhere was not found"]),
        ('python = "./broken"', ["exited with code 127: no libpython"]),
    ],
)
def test_a_program_that_fails_before_the_launch_is_quoted(tmp_path, setting, words):
    project = LocalProject(
        tmp_path, {"t.py": "", "broken": "#!/bin/sh\necho no libpython; exit 127"}, ONE_HOST + setting
    )
    (project.path / "broken").chmod(0o755)
    result = project.ddpctl("run", "t.py")
    assert result.returncode == 3 and all(word in result.stderr for word in words), result


def test_stacks_stop_and_the_cause_work_through_a_container(tmp_path):
    bwrap = [need_program("bwrap"), "--dev-bind", "/", "/", "--unshare-pid", "--proc", "/proc", "--die-with-parent"]
    script = """
        import ctypes, os, signal, sys, time
        def save(*_):
            time.sleep(0.3)
            print("saved")
            sys.exit()
        def train():
            print("training as pid", os.getpid())
            while True: ctypes.PyDLL(None).sleep(5)  # holds the GIL, so only a signal gets its stack
        signal.signal(signal.SIGTERM, save)
        assert not (sys.argv[1:] and os.environ["RANK"] == "1"), "no rows"
        train()
    """
    hosts = f"{TWO_HOSTS}[defaults]\nprefix = {json.dumps(list(map(str, bwrap)))}\npython = '{sys.executable}'"
    project = LocalProject(tmp_path, {"t.py": script}, hosts)
    run = project.popen("run", "t.py")
    try:
        assert all(run.stdout.readline().endswith("training as pid 2\n") for _ in range(2))
        (group,) = project.ddpctl("stacks", "--json", check=True).json()["stacks"]
        assert group["ranks"] == [0, 1] and group["stack"].endswith("in train")
    finally:
        project.ddpctl("stop", check=True)
    assert run.communicate()[0].count("saved") == 2
    cause = project.cause("t.py", "fail")
    assert (cause["rank"], cause["summary"]) == (1, "AssertionError: no rows")


@pytest.mark.parametrize(("visible", "words", "ranks"), [("2,3", [], 2), ("", [], 1), ("2", ["--devices=0,1,3"], 3)])
def test_the_hosts_own_choice_of_gpus_sets_the_number_of_ranks(tmp_path, visible, words, ranks):
    rows = "".join(f"{number}, GPU-{number}, 100, 100, 0, A100\n" for number in range(4))
    project = LocalProject(tmp_path, {"t.py": "", "nvidia-smi": f"#!/bin/sh\ncat <<END\n{rows}END\n"}, ONE_HOST)
    (project.path / "nvidia-smi").chmod(0o755)
    project.env.update(PATH=f"{project.path}:{project.env['PATH']}", CUDA_VISIBLE_DEVICES=visible)
    assert project.ddpctl("plan", "--json", *words, "t.py", check=True).json()["world_size"] == ranks


def test_a_variable_that_was_written_for_a_shell_arrives_unchanged_with_a_warning(tmp_path):
    project = LocalProject(tmp_path, {"t.py": SHOW}, ONE_HOST + 'env = { PATH = "/cuda/bin:$PATH" }')
    result = project.ddpctl("run", "t.py", "PATH", check=True)
    assert result.stdout.endswith("/cuda/bin:$PATH\n") and "activate = 'export PATH=" in result.stderr


@pytest.mark.parametrize(
    ("script", "remedy"),
    [
        ("input()", "no terminal"),
        ("import getpass; getpass.getpass()", "no terminal"),
        ("import pdb; pdb.Pdb().set_trace()\npass", "ddpctl attach"),
        ("import importlib.metadata as m; m.version('inner')", "-e ."),
        ("import os; os.execlp('sh', 'sh', '-c', 'no-such-tool')", "PATH is not your terminal's"),
        ("import os; os.environ['DATA_ROOT']", "--env DATA_ROOT=VALUE"),
        ("import os; os.execlp('sh', 'sh', '-c', 'PATH=; conda activate x')", "remove that line"),
        ("import linked", "linked is a link to"),
        ("open('linked/x.py')", "linked is a link to"),
        ("open('logs/a.txt', 'w')", 'os.makedirs("logs"'),
        ("import inner", "--env PYTHONPATH=src"),
        (KILLED_CHILD, "a process that this rank started was killed"),
    ],
)
def test_a_failure_that_the_desk_did_not_have_gets_its_own_remedy(tmp_path, script, remedy):
    files = {"t.py": script, "../away/lib/x.py": "", "src/inner.py": ""}
    project = LocalProject(tmp_path, files, f'{ONE_HOST}workdir = "{tmp_path}/hosts/work"')
    (project.path / "linked").symlink_to("../away/lib")
    (project.path / "logs").mkdir()
    assert remedy in project.cause("t.py")["remedy"]


@pytest.mark.parametrize(("first", "warned"), [("", True), ("set -euo pipefail", False)])
def test_a_pipe_that_hides_a_crash_gets_a_warning(tmp_path, first, warned):
    project = LocalProject(tmp_path, {"t.sh": f"{first}\ntrue 2>&1 \\\n  | tee log.txt\n"}, ONE_HOST)
    assert ("set -o pipefail" in project.ddpctl("run", "t.sh", check=True).stderr) is warned


def test_a_path_that_leads_up_from_the_scripts_folder_is_explained(tmp_path):
    project = LocalProject(tmp_path, {"a/b/t.py": "open('../../data/x')", "data/x": ""}, ONE_HOST)
    assert "exists as seen from a/b" in project.cause("a/b/t.py")["remedy"]


def test_a_state_folder_that_cannot_be_written_is_not_blamed_on_the_workdir(tmp_path):
    project = LocalProject(tmp_path, {"t.py": "", "../state/jobs": "a file"}, ONE_HOST)
    errors = project.ddpctl("run", "t.py").stderr
    assert "DDPCTL_HOME" in errors and "workdir" not in errors


@pytest.mark.parametrize("words", [["t.py"], ["go.sh"], ["bash", "go.sh"]])
def test_a_file_that_a_script_expects_beside_itself_is_found_for_the_remedy(tmp_path, words):
    files = {"sub/t.py": "open('c.yaml')", "sub/c.yaml": "", "sub/go.sh": f"{sys.executable} t.py"}
    result = LocalProject(tmp_path, files, ONE_HOST).ddpctl("run", *words, cwd="sub")
    assert "is in sub, but ranks start at the top of the project" in result.stderr, result


def test_a_shell_script_with_the_line_ends_of_windows_is_refused_before_it_runs(tmp_path):
    project = LocalProject(tmp_path, {"go.sh": "mkdir out\r\n"}, ONE_HOST)
    result = project.ddpctl("run", "go.sh")
    assert result.returncode == 3 and "go.sh has Windows' line ends" in result.stderr, result
    assert not list(project.path.glob("out*"))


@pytest.mark.parametrize(("script", "words", "warns"), [("init", [], False), ("", [], True), ("", ["-Hlocal"], False)])
def test_ranks_that_never_form_a_group_do_not_succeed_without_a_word(tmp_path, script, words, warns):
    files = {
        "torch/distributed/distributed_c10d.py": "def init_process_group(): pass",
        "torch/__init__.py": "",
        "t.py": "from torch.distributed.distributed_c10d import *\n" + script.replace("init", "init_process_group()"),
    }
    result = LocalProject(tmp_path, files).ddpctl("run", *words, "t.py", check=True)
    assert result.output.count("each of the 2 ranks may have worked alone") == warns, result
