import os

from launcher.contract.facts import Gpu, GpuUser, Memory
from launcher.contract.history import Attempted, Spawned, View, fold
from launcher.host import system
from launcher.host.runs.rundir import RunDir
from launcher.host.runs.views import VitalsMeter
from launcher.host.system import gpus


def test_a_rank_is_credited_with_its_own_gpu_memory_and_its_gpus_load(tmp_path, monkeypatch):
    """There is no GPU to test on, so the two queries are replaced."""
    cards = [Gpu(0, "A", Memory(80, 0), busy_percent=10.0), Gpu(1, "A", Memory(80, 0), busy_percent=93.0)]
    monkeypatch.setattr(gpus, "gpus", lambda: cards)
    monkeypatch.setattr(gpus, "gpu_users", lambda: [GpuUser(1, 0, 70), GpuUser(os.getpid(), 1, 30)])
    run = RunDir(system.current(), str(tmp_path))
    history = fold([Attempted(1.0, 0), Spawned(1.0, "0", run.system.identify(os.getpid()))])
    vitals = VitalsMeter().read(run, View(None, history, True, 2.0))["0"]
    assert (vitals.gpu_percent, vitals.gpu_memory_bytes) == (93.0, 30)
