"""Mixed systems, builds of torch and macOS. No Mac or Windows host is at hand, so their facts are written by hand."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from launcher.config.model import Config, Job, Torchrun
from launcher.contract.facts import Question
from launcher.contract.probes import Dial, Reach
from launcher.diagnose.checks import check_sites, interfaces_of
from launcher.diagnose.health import check_canary
from launcher.diagnose.paths import blocked_program, broken_path
from launcher.host import system
from launcher.host.agent.calls.survey import take
from launcher.host.agent.session import Session
from launcher.ops.context import Context
from launcher.ops.launch.rendezvous import check_rendezvous
from launcher.plan import variables
from launcher.plan.network import Link
from tests.support import macos
from tests.support.setups import doctor, errors, measured
from tests.support.sites import site


def config_of(*sites, **settings):
    return Config(Path("."), tuple(each.host for each in sites), Job("job", collectives="native"), **settings)


def findings_for(*sites):
    return list(check_sites(config_of(*sites), sites, {each.name: ("torch",) for each in sites}))


@pytest.mark.parametrize(("family", "name"), [("darwin", "macOS"), ("windows", "Windows")])
def test_without_the_bridge_ranks_on_two_systems_are_refused_and_offered_the_coordinator_form(family, name):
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


NO_ROUTE = Reach(Dial("mini2", "10.0.0.2", 40000, "token"), "connect", "No route to host", 65, source="10.0.0.1")
EXEMPTION = "com.apple.network.local-network AllowedEthernetLocalNetworkAddresses -array-add 10.0.0.0/24"


def test_local_network_privacy_is_named_when_it_stops_the_agent():
    found = broken_path(site("mini1", 1, "darwin"), site("mini2", 2, "darwin"), [NO_ROUTE])
    assert "macOS keeps this Python off the local network" in found.message
    assert EXEMPTION in found.remedy and "Privacy & Security" not in found.remedy


def test_local_network_privacy_is_named_when_it_stops_only_the_detached_python():
    (found,) = check_canary(site("mini1", 1, "darwin"), True, None, [NO_ROUTE])
    assert found.message.startswith("once detached, /venv/bin/python cannot reach mini2")
    assert EXEMPTION in found.remedy


def test_the_exemption_is_for_the_kind_of_link_and_a_local_mac_may_allow_its_terminal():
    mini = site("mini1", 1, "darwin", facts={"interfaces": macos.interfaces()})
    mini = replace(mini, host=replace(mini.host, ssh="local"))
    (found,) = check_canary(mini, True, None, [NO_ROUTE._replace(source="198.51.100.7")])
    assert found.remedy.startswith("allow the terminal app in System Settings > Privacy & Security > Local Network")
    assert "AllowedWiFiLocalNetworkAddresses -array-add 198.51.100.0/23" in found.remedy


def test_a_macs_firewall_is_opened_for_the_program_that_was_dialled():
    target = site("mini2", 2, "darwin", facts={"agent_program": "/Library/My Python.app"})
    silence = NO_ROUTE._replace(error="timed out", errno=None)
    assert "--unblockapp '/Library/My Python.app'" in broken_path(site("mini1", 1, "darwin"), target, [silence]).remedy
    assert "--unblockapp /opt/python3`" in blocked_program("mini1", target, "/opt/python3", silence).remedy


def test_a_macs_interfaces_are_shown_by_addresses_that_peers_can_use():
    shown = interfaces_of(site("mini1", 1, "darwin", facts={"interfaces": macos.interfaces()}).survey)
    assert "en0 (192.0.2.10)" in shown and "bridge0 (169.254.7.9)" in shown


@pytest.mark.parametrize(
    ("family", "link", "expected"),
    [
        ("darwin", Link("169.254.7.9", "bridge0"), "169.254.7.9 bridge0"),
        ("windows", Link("2001:db8::10", "en0"), "2001:db8::10 en0"),
        ("darwin", Link("203.0.113.99", "en0"), "192.0.2.10 en0"),
        ("linux", Link("192.0.2.11", "en0"), "192.0.2.11 en0"),
        ("linux", Link("169.254.7.9", "bridge0"), None),
    ],
)
def test_gloo_is_bound_wherever_its_interface_would_lead_it_elsewhere(family, link, expected):
    host = site("a", 1, family, facts={"interfaces": macos.interfaces()})
    assert variables.for_host(host.host, host.survey, link).get("DDPCTL_GLOO_ADDRESS") == expected


def test_a_venv_that_does_not_start_is_quoted_when_no_other_python_will_do(tmp_path, monkeypatch):
    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text("#!/bin/sh\necho 'error: uv trampoline failed to spawn Python child process' >&2; exit 1")
    python.chmod(0o755)
    session = Session(system.current(), "", str(tmp_path / "state"))
    monkeypatch.setattr(session.system, "pythons", lambda: [sys.executable])
    with session.holding("ports"):
        survey = take(session, Question("job", "a", str(tmp_path), {}, needs=("absent",)))
    host = replace(site("a", 1), survey=survey)
    (found,) = check_sites(config_of(host), [host], {"a": ("absent",)})
    assert f"; {python} exited with code 1" in found.message and "uv trampoline failed" in found.message


def test_doctor_dials_the_jobs_own_python(make_cluster):
    cluster = make_cluster(2)
    # To its peers, this Python looks like one that a firewall blocks.
    muzzle = "import socket\nbind = socket.socket.bind\nsocket.socket.bind = lambda self, _: bind(self, ('::1', 0))"
    cluster.on(2, "/usr/bin/python3 -m venv --without-pip venv")
    cluster.on(2, "cd venv/lib/*/site-packages; cat > muzzle.py; echo import muzzle > muzzle.pth", input=muzzle)
    hosts = '[hosts.node1]\npython = "/usr/bin/python3"\n[hosts.node2]\npython = "~/venv/bin/python"'
    project = cluster.project({"hosts.toml": f'{hosts}\n[job]\nscript = "job.py"', "job.py": ""})
    (found,) = errors(doctor(cluster, project))
    assert found["hosts"] == ["node2"]
    assert "node1 reaches its other programs, but not the job's Python" in found["message"]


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
