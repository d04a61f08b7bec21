from types import SimpleNamespace

from launcher.contract.queue import GpuProcess
from launcher.host.supervisor.queue import machine


def test_nvidia_smi_is_asked_seldom_but_at_once_when_a_process_ends_or_gpus_are_booked(monkeypatch):
    living, now, asked = {7}, [0.0], []

    def listed():
        asked.append(now[0])
        return tuple(GpuProcess(pid, pid - 7) for pid in living)

    def used_at(time, claimed=(), to_book=False):
        now[0] = time
        return this.used(claimed, to_book=to_book)

    monkeypatch.setattr(machine, "gpu_processes", listed)
    monkeypatch.setattr(machine, "time", SimpleNamespace(monotonic=lambda: now[0]))
    this = machine.ThisMachine(SimpleNamespace(identify=living.__contains__), has_gpus=True)

    assert [used_at(time) for time in range(8)] == [{0}] * 8 and asked == [0, 6]
    living.clear()
    assert used_at(7.1) == set()
    living.add(8)
    assert (used_at(8), used_at(8, to_book=True)) == (set(), {1})
    living.add(7)
    assert used_at(8.1, claimed=["another"]) == {0, 1}
