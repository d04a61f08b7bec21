import errno
import os
import random

import pytest

from launcher.contract.facts import Process
from launcher.contract.history import Attempted, Begun, Spawned
from launcher.host import system
from launcher.host.runs.journal import Journal, Reserve, read_history
from launcher.host.runs.logfiles import LogReader, LogWriter, last_record, segments_in
from launcher.host.runs.rundir import RunDir


@pytest.fixture
def run(tmp_path):
    (tmp_path / "logs").mkdir()
    return RunDir(system.current(), str(tmp_path))


def writer(run, cap=10**9):
    return LogWriter(run.logs, "0", cap, Reserve(run))


def read(run, reader):
    """Lines, with None for each that was dropped."""
    records = reader.records(segments_in(run.logs)["0"])
    return [line for each in records for line in (each.body.split(b"\n")[:-1] if each.body else [None] * each.lines)]


def last(run):
    return last_record(run.logs, "0", segments_in(run.logs)["0"])


@pytest.mark.parametrize("seed", range(40))
def test_a_reader_gets_each_line_once_or_counts_it_as_dropped(run, seed, monkeypatch):
    """With rotation, a disk that fills and empties, writers that start again and readers that reconnect."""
    rng = random.Random(seed)
    cap, flaky = rng.choice([2000, 20_000, 10**9]), rng.random() < 0.5
    log, reader, written, seen = writer(run, cap), LogReader(run.logs, "0", 0), [], []
    real_write = os.write

    def on_a_full_disk(descriptor, data):
        if room := rng.randrange(len(data)) * rng.randrange(2):
            return real_write(descriptor, data[:room])
        raise OSError(errno.ENOSPC, "full")

    for _ in range(300):
        # Lines that look like headers must not mislead anybody.
        lines = [b"%d 1 %d 0.5" % (len(written) + n, rng.randrange(30)) for n in range(rng.randint(1, 20))]
        written += lines
        with monkeypatch.context() as patch:
            if flaky and rng.random() < 0.3:
                patch.setattr(os, "write", on_a_full_disk)
            log.write(b"\n".join(lines) + b"\n", 1.0)
        if rng.random() < 0.03:
            log.account(1.0)
            log = writer(run, cap)
        if rng.random() < 0.1:
            reader = LogReader(run.logs, "0", reader.cursor) if rng.random() < 0.5 else reader
            seen += read(run, reader)
    log.account(1.0)
    seen += read(run, reader)

    assert len(seen) == len(written) == last(run).end
    assert all(line in (None, original) for line, original in zip(seen, written, strict=True))
    assert flaky or cap < 10**9 or None not in seen
    assert sum(entry.stat().st_size for entry in os.scandir(run.logs)) < cap * 1.2


def test_at_the_cap_the_beginning_and_the_end_are_kept(run):
    log = writer(run, 8000)
    for number in range(5000):
        log.write(b"%d\n" % number, 1.0)
    seen = read(run, LogReader(run.logs, "0", 0))
    assert (seen[0], seen[2500], seen[-1], len(seen)) == (b"0", None, b"4999", 5000)


def test_a_cursor_may_stand_inside_a_record(run):
    writer(run).write(b"a\nb\nc\n", 1.0)
    assert read(run, LogReader(run.logs, "0", 2)) == [b"c"]


def test_a_record_that_is_half_written_is_read_once_it_is_whole(run):
    log = writer(run)
    log.write(b"first\n", 1.0)
    log.write(b"x" * 50_000 + b"\n", 2.0)
    (path,) = (entry.path for entry in os.scandir(run.logs))
    with open(path, "r+b", buffering=0) as file:
        whole, reader, seen = file.read(), LogReader(run.logs, "0", 0), []
        for size in (*range(25, 50), 30_000):
            file.truncate(size)
            seen += read(run, reader)
            assert last(run).body == b"first\n"
            file.seek(0)
            file.write(whole)
    assert seen + read(run, reader) == [b"first", b"x" * 50_000]
    assert last(run)[:3] == (1, 1, 2.0)


def test_a_journal_is_read_past_torn_lines_and_entries_of_a_later_release(run):
    Journal(run).write(Begun(1.0, Process(1, "")))
    with open(run.journal, "a") as file:
        file.write('{"event": "teleported", "time": 2}\n{"event": "exited", "ti')
    journal = Journal(run)
    journal.write(Attempted(3.0, 0))
    journal.write(Spawned(4.0, "0", Process(7, "")))
    history = read_history(run)
    assert (history.attempt, history.lives["0"].spawned.process.pid, history.lives["0"].exited) == (0, 7, None)
