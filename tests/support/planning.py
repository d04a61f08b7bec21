"""Plans from the text of a hosts file and made-up facts."""

import textwrap

from launcher.config.load import load
from launcher.contract.facts import Address, Gpu, Identity, Interface, Memory, Port, Python, Survey
from launcher.plan import roles
from launcher.plan.launch import Facts, plan_hosts, plan_run
from launcher.plan.network import Link

RUN = "0007-abcdef"


def configure(folder, text):
    (folder / "hosts.toml").write_text(textwrap.dedent(text))
    return load(folder / "hosts.toml")


def survey(config, host, address, *, gpus=0, family="linux", machine=None):
    home, memory = f"/home/{host.name}", Memory(2**33, 2**32)
    procs = max(gpus, 1) if roles.stated_procs(host) is None else roles.stated_procs(host)
    ports = {**roles.ports(config, host)[0], **{f"ring{index}": 30100 + index for index in range(procs)}}
    return Survey(
        identity=Identity(family, "x86_64", machine or host.name, home, f"{home}/lib", home),
        workdir=f"{home}/work",
        job_dir=f"{home}/job",
        interfaces=(Interface("eth0", (Address(address, 24),)),),
        memory=memory,
        gpus=tuple(Gpu(number, "A100", memory) for number in range(gpus)),
        python=Python(f"{home}/venv/bin/python", "3.12.0", {"torch": "2.13.0"}),
        tool=f"{home}/bin/{host.program.command[0]}" if host.program.command else None,
        script_found=True,
        probe_port=40000,
        probe_token="probe",
        ports={purpose: Port(number) for purpose, number in ports.items()},
    )


def facts(config, prefix="192.0.2.", **about):
    """Host number n is at 192.0.2.n, unless it has an `address`. `about` goes to every host's survey."""
    own = {host.name: f"{prefix}{number}" for number, host in enumerate(config.hosts, 1)}
    members = roles.members(config)
    return Facts(
        {host.name: survey(config, host, own[host.name], **about) for host in members},
        {host.name: Link(host.address or own[host.name], "eth0") for host in members},
        etcd="/usr/bin/etcd" if roles.uses_etcd(config) and roles.rendezvous_host(config) else None,
    )


def plan(config, **about):
    found = facts(config, **about)
    return plan_hosts(config, found, plan_run(config, found, RUN, "token", 0.0))


def processes(plans):
    """By "host:source", as logs tag them."""
    return {f"{name}:{process.source}": process for name, each in plans.items() for process in each.host.processes}
