"""What every System must do. On Linux the macOS one runs too; tests/platforms runs this file under Wine."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.contract.facts import Process
from launcher.host.system import TAG, current
from tests.support.needs import need_program
from tests.support.waiting import wait_until

CHECKOUT = str(Path(__file__).parents[3])
NAP = "import time\nfor _ in range(1200): time.sleep(0.1)"
# Starts a napper in a session of its own, and prints its pid.
ESCAPE = """
import os, subprocess, sys
away = {{"creationflags": subprocess.DETACHED_PROCESS}} if os.name == "nt" else {{"start_new_session": True}}
quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
print(subprocess.Popen([sys.executable, "-c", {nap!r}], env={env}, **away, **quiet).pid, flush=True)
"""
WITHOUT_TAG = f"{{name: value for name, value in os.environ.items() if name != {TAG!r}}}"


def darwin_on_linux():
    """With Linux's ps and lsof, which take the same options, and /proc in place of the one system call."""
    from launcher.host.system.darwin.system import Darwin
    from launcher.host.system.linux import procfs
    from launcher.host.system.tool import output_of

    def arguments(pid):
        words = procfs.read(f"/proc/{pid}/cmdline")
        return words.count(0).to_bytes(4, "little") + b"/program\0\0\0" + words + procfs.read(f"/proc/{pid}/environ")

    need_program("ps"), need_program("lsof")
    return Darwin(lambda argv: output_of([shutil.which(Path(argv[0]).name) or argv[0], *argv[1:]]), arguments)


@pytest.fixture(params=[current, darwin_on_linux] if sys.platform == "linux" else [current], ids=lambda f: f.__name__)
def make_system(request):
    return request.param


@pytest.fixture
def system(make_system):
    return make_system()


@pytest.fixture
def job(tmp_path):
    return f"{tmp_path} é|"


@pytest.fixture
def start(system, job, tmp_path):
    children = []

    def start(code, rank="0", *args, tag=None):
        env = {**os.environ, TAG: job + rank if tag is None else tag}
        children.append(system.spawn([sys.executable, "-c", code, *args], str(tmp_path), env))
        return children[-1]

    yield start
    for process in system.tagged(job):
        system.kill(process)
    for child in children:
        child.kill()
        child.communicate()


def tags_by_pid(found):
    return {process.pid: tag for process, tag in found.items()}


def test_a_child_gets_its_arguments_and_folder_and_no_input(start, tmp_path):
    words = ["two words", '"quoted"', "$(id) %PATH%", "é☃", "back\\", ""]
    child = start("import os, sys; print(sys.argv[1:], repr(sys.stdin.read())); sys.exit(os.getcwd())", "0", *words)
    out, err = child.communicate()
    assert out.decode().strip() == f"{words} ''"
    assert os.path.samefile(err.decode().strip(), tmp_path)


def test_a_process_keeps_its_identity_until_it_ends_even_if_nobody_waits_for_it(system, start):
    child = start(NAP)
    process = system.identify(child.pid)
    assert process.pid == child.pid and system.identify(child.pid) == process
    system.kill(process)
    wait_until(lambda: system.identify(child.pid) is None, "its end")
    assert system.usage(child.pid) is None
    system.kill(process)
    system.terminate(process)
    system.request_stack(process)


def test_a_later_process_with_the_same_pid_is_spared(system, start):
    child = start("print('up', flush=True)\n" + NAP)
    child.stdout.readline()
    earlier = Process(child.pid, "1")
    system.terminate(earlier)
    system.kill(earlier)
    assert system.tagged("no such tag", [earlier]) == {}
    with pytest.raises(subprocess.TimeoutExpired):
        child.wait(0.5)


def test_another_agent_finds_a_jobs_processes_and_no_others(make_system, start, job):
    ranks = [start(NAP, "0"), start(NAP, "1")]
    start(NAP, tag="another job|0")
    start(NAP, "0", f"{TAG}={job}0", tag="")  # only mentions the tag, as a grep for it would
    wait_until(lambda: tags_by_pid(make_system().tagged(job)) == {ranks[0].pid: job + "0", ranks[1].pid: job + "1"})


def test_a_grandchild_that_left_the_session_is_found_after_its_parent_has_ended(make_system, start, job):
    child = start(ESCAPE.format(nap=NAP, env=None))
    pid = int(child.stdout.readline())
    child.wait()
    wait_until(lambda: tags_by_pid(make_system().tagged(job)) == {pid: job + "0"})


def test_a_descendant_that_dropped_the_tag_gets_its_ancestors(make_system, start, job):
    child = start(ESCAPE.format(nap=NAP, env=WITHOUT_TAG) + NAP)
    pid = int(child.stdout.readline())
    assert tags_by_pid(make_system().tagged(job)) == {child.pid: job + "0", pid: job + "0"}


def test_a_root_brings_its_descendants_without_any_tag(system, start, job):
    child = start(ESCAPE.format(nap=NAP, env=None) + NAP, tag="")
    pid = int(child.stdout.readline())
    found = system.tagged(job, [system.identify(child.pid)])
    for process in found:
        system.kill(process)
    assert tags_by_pid(found) == {child.pid: "", pid: ""}


def test_the_caller_is_never_found(system, job):
    assert os.getpid() not in tags_by_pid(system.tagged(job, [system.identify(os.getpid())]))


def test_kill_ends_a_process_that_ignores_requests(system, start):
    child = start("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); print('up', flush=True)\n" + NAP)
    child.stdout.readline()
    system.kill(system.identify(child.pid))
    assert (child.wait(), system.signal_name(child.wait())) == ((137, None) if os.name == "nt" else (-9, "SIGKILL"))


if os.name != "nt":

    def test_terminate_wakes_a_suspended_process_so_that_it_can_clean_up(system, start):
        child = start("import signal; signal.signal(signal.SIGTERM, lambda *_: exit(5)); print(flush=True)\n" + NAP)
        child.stdout.readline()
        child.send_signal(signal.SIGSTOP)
        wait_until(lambda: system.usage(child.pid).suspended, "it to be suspended")
        system.terminate(system.identify(child.pid))
        assert child.wait(60) == 5


def test_usage_counts_time_and_memory(system):
    before = system.usage(os.getpid())
    ballast = b"x" * 100_000_000
    wait_until(lambda: sum(range(3_000_000)) and system.usage(os.getpid()).cpu_seconds > before.cpu_seconds, interval=0)
    after = system.usage(os.getpid())
    assert 0.9 * len(ballast) < after.memory_bytes - before.memory_bytes < 2 * len(ballast)
    assert after.cpu_seconds == pytest.approx(sum(os.times()[:2]), abs=1.5)
    assert not after.suspended


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_ports_holder_and_those_who_dialled_it_are_named(system, start, address):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    # Wine learns who holds a socket only once its holder has tried to read from it.
    server = start(f"""
import contextlib, socket
listener = socket.create_server(({address!r}, 0), family={family.value})
listener.setblocking(False)
with contextlib.suppress(OSError): listener.recv(1)
listener.setblocking(True)
print(listener.getsockname()[1], flush=True)
peer = listener.accept()[0]
peer.send(b"x")
{NAP}""")
    port = int(server.stdout.readline())
    client = start(
        f"import socket; s = socket.create_connection(({address!r}, {port})); print(s.recv(1), flush=True)\n{NAP}"
    )
    client.stdout.readline()

    holder = system.port_holder(port)
    if "WINEPREFIX" in os.environ and family == socket.AF_INET6:  # Wine lists these, but with no owner
        assert holder is not None
        return
    assert (holder.process, holder.user) == (system.identify(server.pid), system.user())
    assert "create_server" in holder.command
    assert system.connected_to(port, [server.pid, client.pid, os.getpid()]) == {client.pid}
    assert system.connected_to(port, [server.pid]) == system.connected_to(port, []) == set()
    server.kill()
    server.wait()
    wait_until(lambda: system.port_holder(port) is None, "the port to be free")


def test_a_lock_admits_one_owner_or_many_onlookers(system, tmp_path):
    (tmp_path / "lock").write_text("still readable")
    with open(tmp_path / "lock") as first, open(tmp_path / "lock") as second:
        with open(tmp_path / "lock", "r+") as owner:
            assert system.lock(owner.fileno())
            assert not system.lock(first.fileno(), shared=True)
            assert first.read() == "still readable"
        assert system.lock(first.fileno(), shared=True) and system.lock(second.fileno(), shared=True)
        with open(tmp_path / "lock", "r+") as late:
            assert not system.lock(late.fileno())


def test_a_lock_ends_with_its_killed_holder(system, start, tmp_path):
    holder = start(f"""
import sys; sys.path.insert(0, {CHECKOUT!r})
from launcher.host.system import current
file = open("lock", "w")
print(current().lock(file.fileno()), flush=True)
{NAP}""")
    assert holder.stdout.readline().strip() == b"True"
    with open(tmp_path / "lock", "r+") as file:
        assert not system.lock(file.fileno())
        holder.kill()
        wait_until(lambda: system.lock(file.fileno()), "the lock")


def test_a_detached_process_gets_its_message_and_appends_to_its_log(system, tmp_path):
    log, message = tmp_path / "log", bytes(range(256)) * 1000
    log.write_text("earlier\n")
    code = f"""
import sys; sys.path.insert(0, {CHECKOUT!r})
from launcher.host.system import current
sys.exit(str(current().receive_message() == bytes(range(256)) * 1000))"""
    system.spawn_detached([sys.executable, "-c", code], message, str(log))
    wait_until(lambda: log.read_text().count("\n") > 1, "its answer")
    assert log.read_text() == "earlier\nTrue\n"
