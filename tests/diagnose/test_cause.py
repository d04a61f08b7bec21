"""On endings written to the formats of Python and torch."""

import itertools
from pathlib import Path

import pytest

from launcher.contract import victims
from launcher.contract.history import Exited, Unwinding
from launcher.diagnose import texts
from launcher.diagnose.cause import Ending, find_cause
from launcher.diagnose.stacks import group_stacks, odd_one

PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4000"
TIMED_OUT = "RuntimeError: Timed out waiting 3000ms for recv operation to complete"
COLLECTIVE = "/v/site-packages/torch/distributed/distributed_c10d.py"


def traceback(message):
    return f'Traceback (most recent call last):\n  File "/w/train.py", line 8, in step\n    go()\n{message}\n'


def stack(*files):
    return "Thread 0x01 (most recent call first):\n" + "".join(f'  File "{f}", line 1 in f\n' for f in files)


def raised(rank, message, time=10.0, before="", **fields):
    return ended(rank, 1, time, stderr=before + traceback(message), **fields)


def ended(rank, code, time=10.0, **fields):
    return Ending(f"gpu{rank}", Exited(time, str(rank), code, **fields), "/w")


def stopped(rank, **fields):
    return ended(rank, 143, 12.0, signal="SIGTERM", ended_by_us=True, **fields)


HOLDING = Unwinding(traceback=traceback("ValueError: bad"))
WATCHDOG = "Watchdog caught collective operation timeout\n" + "frame #1: c10d::ProcessGroupNCCL\n" * 200


@pytest.mark.parametrize(
    ("culprit", "summary", "code"),
    [
        (raised(1, "ValueError: bad", time=20), "ValueError: bad", 1),
        (ended(1, 7, 20, stderr="giving up\n"), "giving up", 7),
        (ended(1, 139, 20, signal="SIGSEGV"), "killed by SIGSEGV", 139),
        (ended(1, 137, 20, signal="SIGKILL", stderr=traceback(PEER_GONE)), "killed by SIGKILL", 137),
        (ended(1, 0, 20), "it left early", 1),
        (stopped(1, unwinding=HOLDING), "ValueError: bad", 1),
        (stopped(1, unwinding=HOLDING._replace(uncaught=True)), "ValueError: bad", 1),
        (stopped(1, stderr=traceback("ValueError: bad")), "ValueError: bad", 1),
        (stopped(1, unwinding=Unwinding(traceback=traceback("SystemExit: 5"))), "SystemExit: 5", 5),
        (stopped(1, unwinding=Unwinding(exiting=True)), "it was exiting", 1),
    ],
)
def test_the_culprit_is_named_though_its_victims_exit_first(culprit, summary, code):
    others = [raised(0, PEER_GONE), ended(2, 134, signal="SIGABRT", stderr=WATCHDOG), stopped(3, unwinding=Unwinding())]
    for endings in itertools.permutations([culprit, *others]):
        cause = find_cause(endings)
        assert (cause.host, cause.rank, cause.summary, cause.exit_code) == ("gpu1", 1, summary, code)
        assert cause.victims == (0, 2)


def test_of_two_real_failures_the_one_that_began_first_is_blamed():
    assert find_cause([raised(0, "KeyError: 1", time=10), raised(1, "ValueError: 2", time=30, onset=9)]).rank == 1


def test_an_exception_that_a_rank_got_over_is_not_held_against_it():
    bystander = stopped(1, stderr=traceback("OSError: retrying"), unwinding=Unwinding())
    assert find_cause([raised(0, PEER_GONE), bystander, ended(2, 0)]).rank == 2


def test_ranks_that_were_only_stopped_are_no_cause():
    assert find_cause([stopped(0), ended(1, 0)]) is None


def test_the_rank_that_kept_the_others_waiting_is_blamed_for_their_timeout():
    cause = find_cause([raised(0, TIMED_OUT), stopped(1, stack=stack(COLLECTIVE)), stopped(2, stack=stack("/w/io.py"))])
    assert (cause.rank, cause.kind, cause.frames) == (2, "hang", ('File "io.py", line 1 in f',))


def test_stacks_group_across_workdirs_with_the_odd_one_first():
    dumps = {("a", 0): stack(COLLECTIVE, "/a/t.py"), ("b", 1): stack(COLLECTIVE, "/b/t.py"), ("b", 2): stack("/b/t.py")}
    groups = group_stacks(dumps, {"a": "/a", "b": "/b"})
    assert [(group.ranks, group.hosts) for group in groups] == [((2,), ("b",)), ((0, 1), ("a", "b"))]
    assert odd_one(groups) is groups[0]


def test_a_rank_that_answered_in_both_ways_shows_its_last_answer():
    dump = stack("/w/io.py") + 'Stack (most recent call first):\n  File "/w/train.py", line 6 in load_batch\n'
    assert group_stacks({("a", 0): dump}, {"a": "/w"})[0].stack == 'File "train.py", line 6 in load_batch'


def test_only_the_main_thread_counts():
    assert len(group_stacks({("a", 0): stack("x.py") + "\n" + stack("t.py"), ("a", 1): stack("t.py")}, {})) == 1


def test_nobody_is_the_odd_one_out_by_rank_number_alone():
    assert odd_one(group_stacks({("a", 0): stack("x.py"), ("a", 1): stack("y.py")}, {})) is None
    assert odd_one(group_stacks({("a", 0): stack(COLLECTIVE), ("a", 1): stack("y.py")}, {})).ranks == (1,)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("connect [127.0.1.1]:5012: Connection refused", "peers cannot reach"),
        ("Unable to resolve hostname to a (local) address", "peers cannot reach"),
        ("Gloo connectFullMesh failed with [gloo/transport/tcp/pair.cc:144] no error", "peers cannot reach"),
        ("ifa != nullptr. Unable to find address for: en0", "no such interface"),
        ("ss1.ss_family == ss2.ss_family. 2 vs 10", "IPv4 with IPv6"),
        ("address family mismatch", "IPv4 with IPv6"),
        ("The IPv6 network addresses of (gpu1, 29500) cannot be retrieved", "does not resolve"),
        ("The client socket has timed out after 60000ms", "rank 0 is down"),
        ("The client socket has failed to connect to any network address of (gpu1, 1)", "rank 0 is down"),
        ("The server socket has failed to listen on any local network address", "port is taken"),
        ("code: -98, name: EADDRINUSE", "port is taken"),
        ("Mismatched NCCL version detected", "hosts differ"),
        ("DDP expects same model across all ranks, but Rank 0 has 2 params", "hosts differ"),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "GPU's memory"),
        ("DataLoader worker (pid 7) is killed by signal: Bus error.", "/dev/shm"),
        ("NCCL error\nError while creating shared memory segment /dev/shm/nccl-x", "/dev/shm"),
        ("could not unlink the shared memory file /torch_1_2", "RemoveIPC"),
        ("Call to ibv_reg_mr failed with error Cannot allocate memory", "memlock"),
        ("received 0 items of ancdata", "open files"),
        ("[Errno 116] Stale file handle", "NFS"),
        ("use_libuv was requested but PyTorch was built without libuv support", "lacks libuv"),
        ("makeDeviceForHostname(): unsupported gloo device", "no usable device"),
        ("Distributed package doesn't have NCCL built in", "lacks NCCL"),
        ("Connection closed by peer", "another rank went first"),
        ("Connection reset by peer", "another rank went first"),
        ("Failed to recv, got 0 bytes.", "another rank went first"),
        ("Watchdog caught collective operation timeout", "another rank went first"),
        ("No module named 'timm.models'", "install timm"),
    ],
)
def test_a_known_text_gets_its_remedy(text, remedy):
    assert remedy in find_cause([raised(0, f"RuntimeError: {text}")]).remedy


def test_a_signal_that_we_did_not_send_gets_its_remedy():
    assert "ran out of memory" in find_cause([ended(0, 137, signal="SIGKILL")]).remedy
    assert "/dev/shm" in find_cause([ended(0, 135, signal="SIGBUS")]).remedy


def test_a_stack_that_waits_for_a_build_lock_gets_its_remedy():
    (group,) = group_stacks({("a", 0): stack("/v/site-packages/torch/utils/file_baton.py")}, {})
    assert "stale lock" in group.remedy


@pytest.mark.parametrize("harmless", texts.HARMLESS)
def test_a_harmless_text_is_never_the_cause(harmless):
    cause = find_cause([ended(0, 3, stderr=f"[W socket.cpp] The client socket has failed to connect ({harmless})\n")])
    assert (cause.summary, cause.remedy) == ("exited with code 3", None)


def test_an_earlier_warning_explains_an_error_of_torch_but_not_the_scripts_own():
    warning = "[W] Unable to resolve hostname to a (local) address\n"
    assert "cannot reach" in find_cause([raised(0, "RuntimeError: no error", before=warning)]).remedy
    assert find_cause([raised(0, "ValueError: bad", before=warning)]).remedy is None


@pytest.mark.parametrize("path", ["data/x.csv", "./data/x.csv", "/w/data/x.csv"])
def test_a_missing_file_that_the_sync_left_out_is_pointed_out(path):
    endings = [raised(0, f"FileNotFoundError: [Errno 2] No such file or directory: '{path}'")]
    assert find_cause(endings, {"data/x.csv": "include it"}.get).remedy == "include it"
    assert find_cause(endings).remedy is None


def test_the_troubleshooting_page_lists_every_known_text():
    page = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
    with_a_remedy = [text for signs, _ in texts.REMEDIES for text in signs]
    known = [*with_a_remedy, *texts.HARMLESS, *victims.PEER_GONE, *victims.PEER_SILENT]
    assert [text for text in known if f"`{text}" not in page] == []
