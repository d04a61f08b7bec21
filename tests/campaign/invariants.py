"""What must hold after every trial."""

import re
from collections import defaultdict

from tests.campaign.stage import SECRET
from tests.support.waiting import wait_until

_TAGGED = re.compile(r"\[node\d:(\w+)\] (.*)")
_NUMBERED = re.compile(r"line (\d+) (\d+) (\d+) x{80}\.")
_MARKER = re.compile(r"\[ddpctl: ([\d,]+) lines? dropped: .*\]")


def check_log(log, written, *, may_drop=False, exact=False, cut_short=()):
    """Each rank's lines come once each, whole and in order, and a marker counts any that are missing.

    Ranks in `cut_short` may lack their last lines, which had nobody left to take them. `exact` is for ranks that
    wrote nothing but numbered lines. Returns how many lines were dropped.
    """
    by_rank = defaultdict(list)
    for line in log.splitlines():
        tagged = _TAGGED.fullmatch(line)
        assert tagged, f"a line has no tag: {line!r}"
        by_rank[tagged[1]].append(tagged[2])
    total = 0
    for rank in {rank for _, rank in written}:
        counts = {attempt: count for (attempt, owner), count in written.items() if owner == rank}
        steps = list(_steps(rank, by_rank[str(rank)], end=(max(counts) + 1, 0)))
        for step in steps:
            before, dropped, after = step
            missing = _between(before, after, counts)
            problem = f"rank {rank}: {missing} lines are missing from {before} to {after}; markers count {dropped}"
            assert may_drop or not dropped, problem
            if not (step is steps[-1] and rank in cut_short):
                assert dropped == missing if exact else dropped >= missing, problem
            total += dropped
    return total


def _steps(rank, texts, end):
    """For each numbered line, and for the end: the (attempt, number) before it, the lines dropped, and its own."""
    before, dropped = (-1, -1), 0
    for text in texts:
        if marker := _MARKER.fullmatch(text):
            dropped += int(marker[1].replace(",", ""))
        elif numbered := _NUMBERED.fullmatch(text):
            here = (int(numbered[1]), int(numbered[3]))
            assert int(numbered[2]) == rank and here > before, f"rank {rank}: {text!r} comes after {before}"
            yield before, dropped, here
            before, dropped = here, 0
        else:
            assert "xxxx" not in text, f"rank {rank}: a torn line: {text!r}"
    yield before, dropped, end


def _between(before, after, counts):
    if before[0] == after[0]:
        return after[1] - before[1] - 1
    # A rank that was killed between a line and its note of it wrote one more than it knows.
    rest = max(0, counts.get(before[0], 0) - before[1] - 1)
    return rest + sum(count for attempt, count in counts.items() if before[0] < attempt < after[0]) + after[1]


def check_nothing_is_left(stage):
    assert not stage.living(), f"ranks or their daemons are still alive: {stage.living()}"

    def left():
        return [process for host in stage.cluster.hosts for process in stage.cluster.processes(host)]

    # An agent whose controller was cut off ends with its lease.
    try:
        wait_until(lambda: not left(), timeout=90, interval=0.2)
    except AssertionError:
        raise AssertionError(f"left running: {left()}") from None


def check_attempts_never_overlapped(stage):
    report = stage.cues / "overlap"
    assert not report.exists(), report.read_text()


def check_the_secret_is_kept(stage):
    for command in stage.commands:
        assert SECRET not in command.stdout + command.stderr, "the secret was printed"
        assert "fault in ddpctl" not in command.stderr and "agent failed" not in command.stderr, command.stderr
    for host in (1, 2, 3):
        for path in stage.state_on(host).rglob("*"):
            assert not path.is_file() or SECRET.encode() not in path.read_bytes(), f"the secret is in {path}"
            assert path.name != "supervisor.log" or not path.read_text(), path.read_text()
