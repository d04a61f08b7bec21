import pytest

from launcher.diagnose.launchers import failed_worker

WORKER = ["Traceback (most recent call last):", '  File "t.py", line 1, in <module>', "    import x", "ImportError: x"]
TORCHRUN = "Root Cause (first observed failure):\n  rank      : 2 (local_rank: 2)\n  exitcode  : 1 (pid: 330)\n"


@pytest.mark.parametrize("tag", ["", "[rank2]: ", "[rank2]:", "[default2]:", "[rank2]:[rank2]: "])
def test_a_workers_exception_is_found_under_each_kind_of_tag(tag):
    rank, raised = failed_worker("".join(f"{tag}{line}\n" for line in WORKER) + TORCHRUN)
    assert (rank, raised.summary) == (2, "ImportError: x")
    assert raised.last_frames("") == ('File "t.py", line 1, in <module>', "  import x")


def test_argparses_refusal_is_the_cause_although_it_has_no_traceback():
    refusal = "t.py: error: unrecognized arguments: --local-rank=0"
    rank, raised = failed_worker(f"usage: t.py\n{refusal}\n" + TORCHRUN.replace(": 1 (pid", ": 2 (pid"))
    assert (rank, raised.summary) == (2, refusal)
