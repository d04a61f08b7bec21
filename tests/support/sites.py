"""Surveyed hosts, written by hand, for the checks that are pure."""

from launcher.config.model import Host
from launcher.contract.facts import Address, Identity, Interface, Memory, Python, Survey
from launcher.plan.network import Site


def site(name, number, family="linux", *, facts=None, **settings):
    """At 10.0.0.`number`. `facts` replace those of the survey, and `settings` are the host's."""
    # macOS and Windows list an interface's IPv6 addresses first.
    addresses = (*(() if family == "linux" else (Address(f"fe80::{number}", 64),)), Address(f"10.0.0.{number}", 24))
    survey = Survey(
        identity=Identity(family, "arm64", f"machine{number}", "/home/ml", "/lib", "/state"),
        workdir="/home/ml/job",
        job_dir="/state/job",
        interfaces=(Interface("Ethernet" if family == "windows" else "en0", addresses),),
        memory=Memory(2**34, 2**33),
        gpus=(),
        python=Python("/venv/bin/python", "3.12.1", {"torch": "2.13.0"}),
        tool=None,
        script_found=True,
        probe_port=40000,
        probe_token="token",
        ports={},
    )
    return Site(Host(name, name, **settings), survey._replace(**(facts or {})))
