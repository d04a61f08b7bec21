"""Each kind of fault once, and each moment at least once."""

import pytest

from tests.campaign import resuming
from tests.campaign.invariants import check_log
from tests.campaign.runner import play_all
from tests.campaign.scenarios import FAULTS, PAIRS, scenario
from tests.support import lab
from tests.support.cluster import NAMESPACES
from tests.support.needs import need, need_root

MOMENTS = {
    "long-cut": "running",
    "controller-cut": "running",
    "short-cut": "running",
    "reboot": "start-up",
    "hang": "running",
    "hub-killed": "restart",
    "supervisor-killed": "running",
    "controller-killed": "sync",
    "two-controllers": "launch",
    "disk-full": "running",
    "log-cap": "running",
    "raise": "restart",
    "exit": "start-up",
    "segfault": "running",
    "kill": "stop",
    "linger": "running",
    "leave": "running",
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "bridge", [pytest.param(False, id="native"), pytest.param(True, id="bridge", marks=pytest.mark.long)]
)
def test_the_invariants_hold_under_every_kind_of_fault(tmp_path, bridge):
    need_root()
    need(lab.available(), NAMESPACES)
    assert MOMENTS.keys() == FAULTS.keys()
    results = list(play_all([scenario(PAIRS.index(pair), bridge) for pair in MOMENTS.items()], 4, tmp_path))
    problems = [f"{result.scenario}\n{result.problem}" for result in results if result.problem]
    assert not problems, "\n".join(problems)


def test_a_job_resumes_from_its_newest_whole_checkpoint_after_a_fault_at_each_moment(tmp_path):
    need_root()
    need(lab.available(), NAMESPACES)
    cases = [("rank-killed", "save", "shards"), ("replaced", "copy", "numbered-shards"), ("reboot", "restart", "file")]
    scenarios = [resuming.scenario(resuming.CASES.index(case)) for case in cases]
    results = play_all(scenarios, 3, tmp_path, resuming.Trial)
    problems = [f"{result.scenario}\n{result.problem}" for result in results if result.problem]
    assert not problems, "\n".join(problems)


def log(*items):
    marker = "[ddpctl: {} lines dropped: the disk was full]".format
    texts = [marker(-item) if item < 0 else f"line 0 0 {item} {'x' * 80}." for item in items]
    return "".join(f"[node1:0] {text}\n" for text in texts)


@pytest.mark.parametrize("items", [(0, 1, 3), (0, 1, 2), (1, 2, 3), (0, 1, 1, 2, 3), (0, 2, 1, 3), (0, -3, 3), ()])
def test_the_check_of_logs_notices_lost_repeated_and_miscounted_lines(items):
    assert check_log(log(0, -2, 3), {(0, 0): 4}, may_drop=True, exact=True) == 2
    with pytest.raises(AssertionError):
        check_log(log(*items), {(0, 0): 4}, may_drop=True, exact=True)
