"""Choosing between torch's own collectives and the bridge, by what the hosts can reach."""

import datetime
import re
from collections.abc import Sequence
from pathlib import Path

from launcher.config.model import Config, Program
from launcher.contract.errors import Finding, Refused, fold_findings, raise_on_errors
from launcher.diagnose.bridge import why_no_gate
from launcher.diagnose.checks import Needs
from launcher.ops.context import Context
from launcher.ops.launch.network import choose_network, dial, settle
from launcher.plan import bridge
from launcher.plan.bridge import Bridging
from launcher.plan.launch import procs_of
from launcher.plan.network import Network, Reaches, Site, in_waves, on_one_machine

BLOCKED = "the hosts do not reach each other on all ports"
_MPS = re.compile(rb"""["']mps["':]|torch\.accelerator""")
_NCCL = re.compile(rb"""init_process_group\(\s*(backend\s*=\s*)?["']nccl["']""")


def choose_route(context: Context, sites: Sequence[Site], needs: Needs) -> tuple[Network, Bridging | None]:
    """Prove a network for Gloo and NCCL, or else for the bridge. Raises `Refused` if neither works."""
    config = context.config
    if not bridge.applies(config, sites, needs):
        return choose_network(context, sites), None
    bridging = bridge_if_known(context, sites)
    if bridging is None:
        try:
            return choose_network(context, sites), None
        except Refused as refusal:
            bridging = bridge_instead(context, sites, refusal.findings)
    context.note(bridge.describe(bridging))
    return bridging.network, bridging


def bridge_if_known(context: Context, sites: Sequence[Site]) -> Bridging | None:
    """Lay the bridge out if the job needs it on any network, or if `bridge_port` is set and other ports are closed."""
    config = context.config
    reason = bridge.certain_reason(
        config, sites, uses_mps=_uses_mps(config, sites), needs_nccl=_needs_nccl(config, sites)
    )
    if network := on_one_machine(config, sites) or (
        choose_network(context, sites) if reason and not sites[1:] else None
    ):
        return _checked(bridge.on_loopback(config, reason, sites, network), sites) if reason else None
    if not reason and not config.job.bridge_port:
        return None
    reaches = _dial_all(context, sites)
    if not reason and bridge.all_ports_open(sites, reaches):
        return None
    bridging = bridge.lay_out(config, reason or BLOCKED, sites, reaches)
    if bridging is None:
        raise Refused(*fold_findings(why_no_gate(sites, reaches)))
    return _checked(bridging, sites)


def offer_one_port(faults: Sequence[Finding]) -> tuple[Finding, ...]:
    also = "; or open one port, and name it as bridge_port in [job]"
    return tuple(f._replace(remedy=f"{f.remedy}{also}") if "firewall" in (f.remedy or "") else f for f in faults)


def bridge_instead(context: Context, sites: Sequence[Site], faults: Sequence[Finding]) -> Bridging:
    """Lay the bridge out on a network that has these faults for Gloo. Raises them if that does not help."""
    reaches = _dial_all(context, sites) if sites[1:] else {}
    bridging = bridge.lay_out(context.config, BLOCKED, sites, reaches) if reaches else None
    if bridging is None:
        raise Refused(*offer_one_port(faults))
    if obstacles := _obstacles(sites):
        raise Refused(*faults, *obstacles)
    return bridging


def make_certificate() -> str:
    """Make a run's key, and a certificate that the key has signed itself, as PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=ddpctl bridge")
    # Valid whatever a host's clock says. It is worth nothing once the run has ended.
    since, until = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 1, 1)
    draft = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), since, until)
    certificate = draft.add_extension(x509.BasicConstraints(True, None), critical=True).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (certificate.public_bytes(pem) + private).decode()


def _dial_all(context: Context, sites: Sequence[Site]) -> Reaches:
    dials = bridge.plan_dials(sites)
    first, second = (dial(context, sites, wave, hasty=True) for wave in in_waves(sites, dials))
    reaches: Reaches = {name: [*first.get(name, ()), *second.get(name, ())] for name in dials}
    everywhere = bridge.lay_out(context.config, "", sites, reaches)
    return reaches if everywhere and len(everywhere.gates) == len(sites) else settle(context, sites, reaches)


def _checked(bridging: Bridging, sites: Sequence[Site]) -> Bridging:
    why = f"the job needs the bridge, because {bridging.reason}; but "
    raise_on_errors([finding._replace(message=why + finding.message) for finding in _obstacles(sites)])
    return bridging


def _obstacles(sites: Sequence[Site]) -> list[Finding]:
    return bridge.obstacles(sites, _ranks(sites))


def _ranks(sites: Sequence[Site]) -> int:
    return sum(procs_of(site.host, site.survey) for site in sites)


def _uses_mps(config: Config, sites: Sequence[Site]) -> bool:
    """Whether several ranks run a script that may put its model on a Mac's GPU."""
    scripts = {site.host.program.script for site in sites if site.survey.identity.family == "darwin"}
    paths = [path for script in scripts if script and (path := config.project / script).is_file()]
    return _ranks(sites) > 1 and any(_MPS.search(path.read_bytes()) for path in paths)


def _needs_nccl(config: Config, sites: Sequence[Site]) -> bool:
    programs = {site.host.program for site in sites if site.survey.identity.family != "linux"}
    return any(asks_only_for_nccl(program, config.project) for program in programs)


def asks_only_for_nccl(program: Program, project: Path) -> bool:
    """Whether an argument names NCCL, or the script starts its group with NCCL and never mentions Gloo."""
    values = {word.rpartition("=")[2].lower() for word in (*program.command, *program.args)}
    if values & {"nccl", "gloo"}:
        return "gloo" not in values
    text = path.read_bytes() if program.script and (path := project / program.script).is_file() else b""
    return bool(_NCCL.search(text)) and b"gloo" not in text.lower()
