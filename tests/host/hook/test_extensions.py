import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from launcher.host.runs.stacks import HOOK_FOLDER

C10D = "def init_process_group(backend=None, init_method=None, rank=-1): print(backend, init_method, rank)"


@pytest.fixture
def run(tmp_path):
    """Runs a script under a copy of the hook that has one more extension."""
    hook = shutil.copytree(HOOK_FOLDER, tmp_path / "hook")

    def run(extension, script, files=None):
        (hook / "_ddpctl/trial.py").write_text("from . import *\ndef install():\n" + textwrap.indent(extension, " "))
        for name, text in {"main.py": textwrap.dedent(script), **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        env = {**os.environ, "PYTHONPATH": str(hook), "DDPCTL_HOOKS": "trial", "PYTHONUNBUFFERED": "1"}
        return subprocess.run([sys.executable, tmp_path / "main.py"], env=env, capture_output=True, text=True)

    return run


def test_callbacks_run_in_order_once_the_module_has_run(run):
    extension = "after_import('late', lambda m: print('first', m.x))\nafter_import('late', lambda m: print('second'))"
    script = (
        "import importlib.util as u; u.find_spec('late'); print('found'); import late, importlib as i; i.reload(late)"
    )
    assert run(extension, script, {"late.py": "x = 1"}).stdout == "found\nfirst 1\nsecond\n"


def test_a_wrapper_sees_the_arguments_of_init_by_name_and_may_change_them(run):
    files = {
        "torch/__init__.py": "",
        "torch/distributed/__init__.py": "from .distributed_c10d import *",
        "torch/distributed/distributed_c10d.py": C10D,
    }
    extension = "around_init(lambda init, given: init(**{**given, 'backend': given['backend'].upper()}))"
    script = "from torch.distributed import init_process_group as init; init('gloo', rank=3)"
    assert run(extension, script, files).stdout == "GLOO None 3\n"


def test_children_load_extensions_and_no_process_sees_the_hook_on_its_path(run):
    script = """
        import os, subprocess, sys
        print(os.getenv("PYTHONPATH"), [folder for folder in sys.path if folder.endswith("hook")])
        if not sys.argv[1:]:
            subprocess.run([sys.executable, __file__, "child"])
            subprocess.run([sys.executable, __file__, "child"], env=os.environ.copy())
    """
    assert run("print('loaded')", script).stdout == "loaded\nNone []\n" * 3


def test_an_extension_that_fails_is_named_and_the_job_goes_on(run):
    done = run("raise KeyError('mine')", "print('ran')")
    assert (done.returncode, done.stdout) == (0, "ran\n") and "KeyError('mine')" in done.stderr
