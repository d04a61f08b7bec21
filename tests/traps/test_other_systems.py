"""Mixed systems, builds of torch and macOS. No Mac or Windows host is at hand, so their facts are written by hand."""

from pathlib import Path

import pytest

from launcher.config.model import Config, Job, Torchrun
from launcher.contract.probes import Dial, Reach
from launcher.diagnose.checks import check_sites
from launcher.diagnose.health import check_canary
from launcher.diagnose.paths import broken_path
from launcher.ops.context import Context
from launcher.ops.rendezvous import check_rendezvous
from launcher.plan import variables
from tests.support.setups import doctor, errors, measured
from tests.support.sites import site


def config_of(*sites, **settings):
    return Config(Path("."), tuple(each.host for each in sites), Job("job"), **settings)


def findings_for(*sites):
    return list(check_sites(config_of(*sites), sites, {each.name: ("torch",) for each in sites}))


@pytest.mark.parametrize(("family", "name"), [("darwin", "macOS"), ("windows", "Windows")])
def test_ranks_on_two_systems_are_refused_and_offered_the_coordinator_form(family, name):
    (found,) = findings_for(site("a", 1), site("b", 2, family))
    assert found.severity == "error"
    assert f"Linux (a) and {name} (b)" in found.message
    assert "procs = 0" in found.remedy
    assert findings_for(site("a", 1), site("b", 2, family, procs=0)) == []


def test_on_windows_ranks_do_without_libuv_and_torchruns_store_is_named():
    windows, heard = site("pc", 1, "windows"), []
    assert variables.for_host(windows.host, windows.survey, None)["USE_LIBUV"] == "0"
    check_rendezvous(Context(config_of(windows, torchrun=Torchrun("static")), None, heard.append), [windows])
    assert [(each.hosts, "libuv" in each.message) for each in heard] == [(("pc",), True)]


def test_a_torch_whose_gloo_has_no_usable_device_is_named(make_cluster):
    cluster = make_cluster(1)
    # Builds for Linux lack the libuv transport, so asking for it gives the very error of such a build.
    project = cluster.project({"hosts.toml": cluster.hosts_file('env = { GLOO_DEVICE_TRANSPORT = "UV" }')})
    report = doctor(cluster, project)
    (found,) = errors(report)
    assert "cannot form even a group of one with Gloo" in found["message"]
    assert "unsupported gloo device" in found["message"]
    assert measured(report, "all-reduce (gloo)") is None


NO_ROUTE = Reach(Dial("mini2", "10.0.0.2", 40000, "token"), "connect", "No route to host", 65)


def test_local_network_privacy_is_named_when_it_stops_the_agent():
    found = broken_path(site("mini1", 1, "darwin"), site("mini2", 2, "darwin"), [NO_ROUTE])
    assert "macOS keeps this Python off the local network" in found.message
    assert "Privacy & Security > Local Network" in found.remedy


def test_local_network_privacy_is_named_when_it_stops_only_the_detached_python():
    (found,) = check_canary(site("mini1", 1, "darwin"), True, None, [NO_ROUTE])
    assert found.message.startswith("once detached, /venv/bin/python cannot reach mini2")
    assert "Privacy & Security > Local Network" in found.remedy


def test_the_detached_probe_dials_with_the_jobs_own_python(make_cluster):
    cluster = make_cluster(2)
    muzzle = (
        "import socket\ndef refuse(*_): raise OSError(1, 'Operation not permitted')\nsocket.socket.connect = refuse"
    )
    cluster.on(2, "/usr/bin/python3 -m venv --without-pip venv")
    cluster.on(2, "cd venv/lib/*/site-packages; cat > muzzle.py; echo import muzzle > muzzle.pth", input=muzzle)
    hosts = '[hosts.node1]\npython = "/usr/bin/python3"\n[hosts.node2]\npython = "~/venv/bin/python"'
    project = cluster.project({"hosts.toml": f'{hosts}\n[job]\nscript = "job.py"', "job.py": ""})
    (found,) = errors(doctor(cluster, project))
    assert found["hosts"] == ["node2"]
    assert "once detached, /home/user2/venv/bin/python cannot reach node1" in found["message"]
