import time

import pytest

from launcher.host.share import pace


@pytest.fixture
def rests_after_work(monkeypatch):
    """Returns the seconds of rest after a block that took 10 ms, of which 3 ms were computing."""
    clocks = {"wall": 100.0, "cpu": 0.0}
    monkeypatch.setattr(pace.time, "monotonic", lambda: clocks["wall"])
    monkeypatch.setattr(pace.time, "sleep", lambda seconds: clocks.update(wall=clocks["wall"] + seconds))
    monkeypatch.setattr(pace, "cpu_time", lambda: clocks["cpu"])

    def measure(cores, percent, is_running=True, **options):
        monkeypatch.setattr(pace.os, "cpu_count", lambda: cores)
        monkeypatch.setattr(pace.CpuMeter, "percent", lambda _: percent)
        rest = pace.Pace(lambda: is_running).begin(**options)
        clocks.update(wall=(ended := clocks["wall"] + 0.01), cpu=clocks["cpu"] + 0.003)
        rest()
        monkeypatch.undo()
        return round(clocks["wall"] - ended, 6)

    return measure


@pytest.mark.parametrize(
    ("cores", "percent", "spares_link", "seconds"),
    [(2, 60, False, 0.1), (2, 60, True, 0.1), (64, 80, True, 0.1), (2, 40, True, 0.01), (64, 70, False, 0)],
)
def test_a_copy_leaves_the_job_half_of_the_link_and_the_cores_of_a_busy_host(
    rests_after_work, cores, percent, spares_link, seconds
):
    assert rests_after_work(cores, percent, spares_link=spares_link) == seconds


def test_a_copy_does_not_rest_when_no_rank_runs(rests_after_work):
    assert rests_after_work(2, 100, is_running=False, spares_link=True) == 0


def test_work_is_timed_on_a_python_that_cannot_time_one_thread(monkeypatch):
    monkeypatch.delattr(time, "thread_time")
    assert time.process_time() <= pace.cpu_time() <= time.process_time()
