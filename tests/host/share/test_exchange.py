import time

from launcher.host.share.exchange import Pace


def test_a_copy_rests_on_a_python_that_cannot_time_one_thread(monkeypatch):
    rests = []
    monkeypatch.delattr(time, "thread_time")
    monkeypatch.setattr(time, "sleep", rests.append)
    Pace(lambda: True).rest()
    assert len(rests) == 1
