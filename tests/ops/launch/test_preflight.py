from pathlib import Path

import pytest

from launcher import Cluster, Finding, Refused
from launcher.config.model import Config, Job, Program
from launcher.contract.facts import Port
from launcher.ops.context import Context
from launcher.ops.launch import preflight
from launcher.ops.launch.preflight import Preflight, as_at_launch
from launcher.ops.launch.workload import UserProgram
from tests.support.sites import site


def context_of(*sites):
    return Context(Config(Path("."), tuple(each.host for each in sites), Job("job")), None, lambda event: None)


def preflight_of(*sites, live_peers=()):
    return Preflight(context_of(*sites), UserProgram(), sites, {each.name: () for each in sites}, live_peers)


def messages(*sites):
    return [finding.message for finding in preflight_of(*sites).findings()]


def test_one_new_check_reaches_start_plan_and_doctor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text("")
    finding = Finding("the new check failed", hosts=("local",))
    monkeypatch.setattr(preflight, "ROUNDS", (*preflight.ROUNDS, [lambda _: [finding]]))

    with Cluster(hosts=["local"], script="job.py") as cluster:
        for verb in (cluster.start, cluster.plan):
            with pytest.raises(Refused, match="the new check failed"):
                verb()
        assert finding in cluster.doctor().findings


def test_a_prediction_excuses_only_the_jobs_own_ports_and_a_script_that_will_be_synced():
    ports = {"master": Port(29501, free=False, job="job"), "api": Port(8000, free=False, job="other")}
    now = site("a", 1, program=Program(script="job.py"), facts={"ports": ports, "script_found": False})
    no_script = "there is no job.py in /home/ml/job"
    own, other = "port 29501 belongs to the running job job", "port 8000 belongs to the running job other"

    assert messages(now) == [no_script, own, other]
    assert messages(*as_at_launch(context_of(now), [now], synced=[])) == [no_script, other]
    assert messages(*as_at_launch(context_of(now), [now], synced=["a"])) == [other]


@pytest.mark.parametrize("script_found", [True, False])
def test_a_port_is_worth_forcing_only_if_nothing_else_is_wrong(script_found):
    facts = {"ports": {"master": Port(29501, free=False)}, "script_found": script_found}

    assert preflight_of(site("a", 1, facts=facts)).passes_but_for_ports() is script_found


def test_a_newcomer_must_fit_the_hosts_that_run_already():
    with pytest.raises(Refused, match="cannot form one torch group"):
        preflight_of(site("mac", 2, "darwin"), live_peers=[site("a", 1)]).require()
