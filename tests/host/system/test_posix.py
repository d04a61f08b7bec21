import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.host.system import current
from tests.support.waiting import wait_until

CHECKOUT = Path(__file__).parents[3]
SYSTEM = "import os, resource, signal, sys, time\nfrom launcher.host.system import current\nsystem = current()\n"


def output_of(code):
    return subprocess.run(
        [sys.executable, "-c", SYSTEM + code], cwd=CHECKOUT, capture_output=True, text=True, check=True
    ).stdout


def test_a_detached_process_survives_the_death_of_its_starters_whole_session(tmp_path):
    waiter = (
        f"while not os.path.exists('{tmp_path}/go'): time.sleep(0.02)\nprint(system.receive_message(), os.getppid())"
    )
    code = (
        f"system.spawn_detached([sys.executable, '-c', {SYSTEM + waiter!r}], b'hi', '{tmp_path}/log')\nos.killpg(0, 9)"
    )
    agent = subprocess.Popen([sys.executable, "-c", SYSTEM + code], cwd=CHECKOUT, start_new_session=True)
    assert agent.wait() == -signal.SIGKILL
    (tmp_path / "go").touch()
    assert wait_until((tmp_path / "log").read_text).startswith("b'hi'")


def test_ranks_get_a_high_file_limit_and_no_ignored_signals():
    rank = "print(resource.getrlimit(resource.RLIMIT_NOFILE)[0], signal.getsignal(signal.SIGHUP) == signal.SIG_DFL)"
    code = f"""
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
signal.signal(signal.SIGHUP, signal.SIG_IGN)
system.become_supervisor()
print(system.spawn([sys.executable, "-c", {SYSTEM + rank!r}], ".", os.environ).stdout.read().decode())"""
    assert output_of(code).split() == ["1000", "True"]


def test_the_layer_loads_nothing_heavy():
    loaded = output_of("system.tagged('x'); system.connected_to(1, [1]); print(*sys.modules)").split()
    assert not {"ctypes", "socket", "dataclasses", "ssl", "shutil"} & set(loaded)


def test_pythons_are_found_off_the_path_in_order_and_once_each(tmp_path, monkeypatch):
    names = [
        "on path/python3",
        ".venv/bin/python",
        "work/bin/python3",
        "miniforge3/bin/python3",
        "miniforge3/envs/ml/bin/python3",
        ".pyenv/versions/3.12.1/bin/python3",
        ".pyenv/versions/3.9.18/bin/python3",
        ".local/share/uv/python/cpython-3.13.0/bin/python3.13",
    ]
    for name in (*names, "on path/python3.12-config", "no venv/bin/python3"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if name.startswith((".venv", "work")):
            (tmp_path / name).symlink_to(tmp_path / names[0])
            (tmp_path / name).parent.with_name("pyvenv.cfg").touch()
        else:
            (tmp_path / name).touch(0o755)
    (tmp_path / "on path/python").symlink_to("python3")
    (tmp_path / "on path/python3.8").symlink_to("gone")
    for name in ("PYENV_ROOT", "XDG_DATA_HOME", "UV_PYTHON_INSTALL_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "on path"))
    found = [os.path.relpath(path, tmp_path) for path in current().pythons() if path.startswith(str(tmp_path))]
    assert found == names
    assert {str(tmp_path / ".local/bin"), str(tmp_path / "miniforge3/bin")} <= set(current().tool_folders())


@pytest.mark.parametrize(("code", "name"), [(0, None), (139, None), (-11, "SIGSEGV"), (-200, "signal 200")])
def test_signals_have_names(code, name):
    assert current().signal_name(code) == name


def test_only_an_overlong_name_is_a_problem():
    assert current().name_problem("a:b/con/" + "x" * 255) is None
    assert "255" in current().name_problem("a/" + "x" * 256)


def test_asking_for_a_stack_does_not_harm_a_program_without_the_hook():
    system = current()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
        system.request_stack(system.identify(cat.pid))
        assert cat.communicate(b"alive")[0] == b"alive"
