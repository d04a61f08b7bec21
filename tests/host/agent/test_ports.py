"""The ports that a live run was promised, as another job's survey sees them."""

import os

import pytest

from launcher.contract.history import Begun, Ended, Verdict
from launcher.contract.plan import HostPlan, Plan, Policy, RunPlan
from launcher.contract.status import Endpoint
from launcher.host import system
from launcher.host.agent.ports import Ports
from launcher.host.agent.session import Session
from launcher.host.runs.journal import Journal
from launcher.host.runs.rundir import take_lock
from tests.support.sshd import free_port


@pytest.fixture
def promised(tmp_path):
    """Another job's `Ports`, the run's port, and the run's journal. We hold its supervisor's lock."""
    session, where = Session(system.current(), "", str(tmp_path)), Endpoint("127.0.0.1", free_port())
    host = HostPlan("a", "", "", "", (), ports=(where.port,), machine=session.system.machine_id())
    run = session.job("first", "a").run("0001-a")
    run.create(Plan(RunPlan("first", run.name, {"a": 1}, where, where, "", Policy(), 0.0), host))
    lock, journal, ports = take_lock(session.system, run.lock, 0), Journal(run), Ports(session)
    journal.write(Begun(1.0, session.system.identify(os.getpid())))
    yield ports, where.port, journal
    ports.answerer.close()
    os.close(lock)


def test_a_promised_port_is_not_opened_even_for_a_moment(promised, monkeypatch):
    ports, number, _ = promised
    monkeypatch.setattr(
        "launcher.host.agent.ports.listen", lambda *_: pytest.fail("rank 0 could not have opened it now")
    )
    port = ports.take(number, pinned=True, clear=False)
    assert (port.free, port.job) == (False, "first")


def test_a_run_that_has_ended_gives_up_its_port_before_its_supervisor_exits(promised):
    ports, number, journal = promised
    journal.write(Ended(2.0, Verdict("succeeded"), ()))
    assert ports.take(number, pinned=True, clear=False).free
