import ast
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from launcher.diagnose.stacks import group_stacks
from launcher.host import hook
from launcher.host.runs import stacks
from launcher.host.runs.rundir import RunDir
from launcher.host.system import current, places
from launcher.host.system.posix import wake_hook
from tests.support.needs import need_module
from tests.support.sshd import free_port
from tests.support.waiting import wait_until

HOOK = Path(hook.__file__).parent
OTHER_PYTHONS = [f"{folder}/bin/python" for folder in places.entries(os.path.expanduser("~/.pyenv/versions"), "3.")]
# Blocks until the test lets it go on.
PAUSE = "import sys\ndef pause():\n    print('paused', flush=True)\n    sys.stdin.readline()\n"


both_ways = pytest.mark.parametrize("gently", [True, False], ids=["thread", "signal"])


class Rank:
    def __init__(self, prefix, code, python, env, gently):
        self.prefix, self._gently = prefix, gently
        prefix.with_suffix(".py").write_text(PAUSE + textwrap.dedent(code))
        env = {**os.environ, "PYTHONPATH": str(HOOK), "DDPCTL_STACK_FILE": str(prefix), **env}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.popen = subprocess.Popen([python, prefix.with_suffix(".py")], env=env, text=True, **pipes)

    def line(self):
        return self.popen.stdout.readline().strip()

    def ask(self):
        system = current()
        process = system.identify(int(self.prefix.with_suffix(".pid").read_text()))
        if self._gently:
            assert system.wake_hook(process, str(self.prefix))
        else:
            system.request_stack(process)

    def stack_with(self, text):
        def answered():
            self.ask()
            return text in (stack := self.prefix.with_suffix(".stack").read_text()) and stack

        return wait_until(answered, f"a stack with {text}", interval=0.2)

    def report(self):
        assert self.line() == "paused"
        assert wake_hook(str(self.prefix))
        wait_until(lambda: self.prefix.with_suffix(".stack").read_text(), "the answer")
        return json.loads(self.prefix.with_suffix(".exception").read_text())

    def finish(self):
        out, err = self.popen.communicate("\n", timeout=120)
        return self.popen.returncode, out, err


@pytest.fixture
def start(tmp_path):
    ranks = []

    def start(code, python=sys.executable, gently=True, **env):
        ranks.append(Rank(tmp_path / f"rank{len(ranks)}", code, python, env, gently))
        return ranks[-1]

    yield start
    for rank in ranks:
        rank.popen.kill()
        rank.popen.wait()


def test_the_hook_uses_no_syntax_that_an_old_python_lacks():
    tree = ast.parse((HOOK / "sitecustomize.py").read_text(), feature_version=(3, 4))
    assert not any(isinstance(node, ast.JoinedStr) for node in ast.walk(tree))


@both_ways
@pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS])
def test_a_rank_shows_its_main_thread_last_and_goes_on(start, python, gently):
    code = """
        import threading, time
        def beside(): began.set(); time.sleep(600)
        began = threading.Event()
        threading.Thread(target=beside, daemon=True).start()
        began.wait()
        pause()
        print("went on")
    """
    rank = start(code, python, gently)
    assert rank.report() == {"uncaught": False, "exiting": False, "traceback": None}
    answers = rank.prefix.with_suffix(".stack")
    answers.write_text("")
    rank.ask()
    stack = wait_until(lambda: "in <module>" in (text := answers.read_text()) and text, "the stack")
    assert ("in beside" in stack.partition("in pause")[0]) == gently
    assert re.findall(r" in (\S+)$", group_stacks({("a", 0): stack}, {})[0].stack, re.M) == ["<module>", "pause"]
    assert rank.finish() == (0, "went on\n", "")


def test_the_script_and_its_children_see_no_trace_of_the_hook(start, tmp_path):
    code = "import os; print(os.getenv('PYTHONPATH'), 'DDPCTL_STACK_FILE' in os.environ, sys.path, sorted(sys.modules))"
    hooked = start(code, PYTHONPATH=f"{HOOK}{os.pathsep}{tmp_path}").line()
    plain = start(code, PYTHONPATH=str(tmp_path)).line()
    builtin = re.compile(" '(atexit|faulthandler)',")
    assert builtin.sub("", hooked) == builtin.sub("", plain).replace(" True ", " False ")
    assert start(code).line().startswith("None False ")


@pytest.mark.parametrize("own", ["answer = 42", "raise RuntimeError('mine')", "import not_installed"])
def test_the_users_own_sitecustomize_works_or_fails_as_it_would_have(start, tmp_path, own):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text(f"print('ran')\n{own}")
    code = "print(getattr(sys.modules.get('sitecustomize'), 'answer', None))"
    hooked = start(code, PYTHONPATH=f"{HOOK}{os.pathsep}{tmp_path / 'own'}")
    assert hooked.finish() == start(code, PYTHONPATH=str(tmp_path / "own")).finish()
    assert hooked.prefix.with_suffix(".pid").read_text() == str(hooked.popen.pid)


def test_a_folder_that_cannot_be_written_does_not_harm_the_job(start, tmp_path):
    assert start("print('ran')", DDPCTL_STACK_FILE=str(tmp_path / "gone/0")).finish() == (0, "ran\n", "")


def test_native_code_that_holds_the_gil_still_gives_a_stack(start):
    code = """
        import ctypes
        def deadlock():
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_mutex_init(mutex, None)
            libc.pthread_mutex_lock(mutex)
            print(flush=True); libc.pthread_mutex_lock(mutex)
        deadlock()
    """
    rank = start(code, gently=False)
    rank.line()
    wait_until(
        lambda: Path(f"/proc/{rank.popen.pid}/stat").read_text().split()[2] == "S" if sys.platform == "linux" else 1
    )
    assert "line 11 in deadlock" in rank.stack_with("in deadlock")
    assert not rank.prefix.with_suffix(".exception").exists()


@pytest.mark.parametrize("threading", ["", "import threading"])
@pytest.mark.parametrize(
    ("code", "uncaught", "exiting", "last_line"),
    [
        ("try: raise ValueError('é')\nfinally: pause()", False, False, "ValueError: é"),
        ("try: raise ValueError('over')\nexcept ValueError: pass\npause()", False, False, None),
        ("import atexit; atexit.register(pause); raise KeyError(3)", True, True, "KeyError: 3"),
        ("import atexit; atexit.register(pause)", False, True, None),
    ],
)
def test_a_rank_that_is_slow_to_end_tells_its_exception(start, threading, code, uncaught, exiting, last_line):
    report = start(f"{threading}\n{code}").report()
    assert (report["uncaught"], report["exiting"]) == (uncaught, exiting)
    assert (report["traceback"] and report["traceback"].splitlines()[-1]) == last_line


def test_secrets_in_an_exception_never_reach_the_disk(start):
    code = "import os\ntry: raise ValueError(os.environ['KEY'], os.getenv('DDPCTL_HIDE'))\nfinally: pause()"
    report = start(code, KEY="first\\line\nsecond", DDPCTL_HIDE="UNSET,KEY").report()
    assert report["traceback"].endswith("ValueError: ('***\\n***', None)\n")


def test_an_exception_is_told_while_the_main_thread_is_stuck_in_native_code(start):
    code = """
        import ctypes
        try: raise ValueError("mine")
        finally: print("paused", flush=True); ctypes.CDLL(None).sleep(600)
    """
    assert start(code).report()["traceback"].endswith("ValueError: mine\n")


def test_a_file_system_without_fifos_still_gets_the_exception(start, tmp_path):
    (tmp_path / "rank0.bell.new").touch()  # so that mkfifo fails
    rank = start("try: raise ValueError('mine')\nfinally: pause()")
    assert rank.report()["traceback"].endswith("ValueError: mine\n")
    assert rank.prefix.with_suffix(".bell").is_file()
    answers = rank.prefix.with_suffix(".stack")
    rank.ask()
    wait_until(lambda: answers.read_text().count("in pause") == 2, "a second answer")


def test_a_burst_of_signals_does_not_overflow_the_handlers_stack(start):
    rank = start("def dive(depth): dive(depth - 1) if depth else pause()\ndive(12)")
    rank.line()
    for _ in range(200_000):
        os.kill(rank.popen.pid, signal.SIGURG)
    assert rank.finish() == (0, "", "")


@both_ways
def test_threads_that_are_busy_in_python_bear_hundreds_of_requests(start, gently):
    code = """
        import threading
        def dive(depth): return depth and sorted([1], key=lambda _: dive(depth - 1))
        def churn():
            while True: dive(8), eval("(lambda: 1)()")
        sys.setswitchinterval(1e-4)
        threading.Thread(target=churn, daemon=True).start()
        pause()
    """
    rank = start(code, gently=gently)
    rank.line()
    answers = rank.prefix.with_suffix(".stack")
    wait_until(lambda: rank.ask() or answers.read_text().count("in pause") > 300, "300 answers", interval=0.002)
    assert rank.finish() == (0, "", "")


def test_a_script_that_closes_every_descriptor_keeps_its_own_files(start):
    code = """
        import os
        pause()
        os.closerange(3, 100)
        files = [open(__file__, "r+") for _ in range(9)]
        pause()
        print(all(file.read(6) == "import" for file in files))
    """
    rank = start(code)
    rank.line()
    threads = Path(f"/proc/{rank.popen.pid}/task")
    wait_until(lambda: all(") S " in stat.read_text() for stat in threads.glob("*/stat")), "the hook to listen")
    print(file=rank.popen.stdin, flush=True)
    rank.line()
    wake_hook(str(rank.prefix))
    wait_until(lambda: len(list(threads.glob("*"))) <= 1, "the hook to give up")
    current().request_stack(current().identify(rank.popen.pid))
    assert rank.finish() == (0, "True\n", "")


@both_ways
def test_a_sleep_is_not_cut_short(start, gently):
    rank = start(
        "import time; print(flush=True); t = time.time(); time.sleep(1); print(time.time() - t > 0.99); pause()",
        gently=gently,
    )
    rank.line()
    for _ in range(20):
        rank.ask()
    assert (rank.line(), rank.line()) == ("True", "paused")
    assert rank.finish() == (0, "", "")


def test_a_rank_that_ends_without_answering_is_not_waited_for(start, tmp_path):
    run = RunDir(current(), str(tmp_path))
    run.stacks = str(tmp_path)
    code = """
        import os
        bell = os.open(sys.argv[0][:-3] + ".bell.ours", os.O_RDWR)
        pause()
        os.read(bell, 1)
    """
    os.mkfifo(tmp_path / "rank0.bell.ours")
    rank = start(code)
    rank.line()
    os.replace(tmp_path / "rank0.bell.ours", tmp_path / "rank0.bell")  # so that the script hears it, and not the hook
    print(file=rank.popen.stdin, flush=True)
    assert stacks.take_stacks(run, ["rank0"], timeout=1000) == {"rank0": stacks.ENDED}


def test_a_forked_child_does_not_answer_for_its_parent(start):
    code = """
        import os, signal
        if os.fork() == 0:
            signal.raise_signal(signal.SIGURG)
            os._exit(0)
        print(os.wait()[1])
    """
    rank = start(code)
    assert rank.finish() == (0, "0\n", "")
    assert rank.prefix.with_suffix(".stack").read_text() == "" and not rank.prefix.with_suffix(".exception").exists()


def test_gloo_and_data_loaders_bear_requests_at_any_moment(start):
    need_module("torch")
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = 0
        for batch in torch.utils.data.DataLoader(range(20), num_workers=1):
            if dist.get_rank() == 1 and batch == 10:
                pause()
            dist.all_reduce(batch)
            total += int(batch)
        print(total)
        dist.destroy_process_group()
    """
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    group["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    waiting, late = (start(code, RANK=rank, **group) for rank in "01")
    wait_until(late.prefix.with_suffix(".pid").exists, "the hook")
    wait_until(waiting.prefix.with_suffix(".pid").exists, "the hook")
    wait_until(
        lambda: waiting.ask() or late.ask() or " in pause" in late.prefix.with_suffix(".stack").read_text(), timeout=120
    )
    waiting.stack_with("in all_reduce")
    system = current()
    for rank in (waiting, late) * 10:
        system.request_stack(system.identify(rank.popen.pid))
    assert late.finish()[:2] == (0, "paused\n380\n")
    assert waiting.finish()[:2] == (0, "380\n")


@pytest.mark.skipif(sys.platform != "linux", reason="starves threads with Linux's scheduler")
def test_a_script_may_end_while_gloo_still_holds_its_last_tensor(start):
    """Without the hook this aborts: Gloo's thread is waiting for the GIL, to free the tensor, as Python shuts down."""
    need_module("torch")
    code = """
        import os, pathlib, time, torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        core = {min(os.sched_getaffinity(0))}
        for thread in pathlib.Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), core)
            if "gloo" in (thread / "comm").read_text():
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
        sys.setswitchinterval(1000)
        dist.all_reduce(torch.ones(4), async_op=True)
        end = time.monotonic() + 0.5
        while time.monotonic() < end:
            pass
    """
    code, _, errors = start(code, GLOO_SOCKET_IFNAME="lo").finish()
    assert code == 0, errors
