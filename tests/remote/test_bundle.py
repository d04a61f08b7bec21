import threading
from concurrent.futures import ThreadPoolExecutor

from launcher.remote import bundle


def test_threads_that_ask_together_share_one_result():
    calls, together = [], threading.Barrier(8)

    @bundle._once
    def slow():
        calls.append(None)
        threading.Event().wait(0.05)
        return len(calls)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: (together.wait(), slow())[1], range(8))) == [1] * 8
