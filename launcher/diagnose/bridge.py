"""Saying why hosts cannot form a bridge."""

from collections.abc import Iterator, Sequence

from launcher.contract.errors import Finding
from launcher.plan.bridge import gate_port
from launcher.plan.network import Reaches, Site, reached


def why_no_gate(workers: Sequence[Site], reaches: Reaches) -> Iterator[Finding]:
    """Name what keeps each host from being the one that all the others can dial."""
    for target in workers:
        port, pinned = gate_port(target), target.survey.ports.get("bridge")
        others = [site for site in workers if site is not target]
        blocked = next((site for site in others if not reached(reaches, site, target, port)), None)
        if pinned and pinned.job:
            yield Finding(f"bridge_port {port} belongs to the running job {pinned.job}", "stop it", (target.name,))
            continue
        if blocked:
            tried = [r for r in reaches[blocked.name] if (r.dial.host, r.dial.port) == (target.name, port)]
            where = "; ".join(f"{r.dial.address}: {r.error or 'no answer'}" for r in tried) or "no address to try"
            what = f"bridge_port {port}" if pinned else "a random port"
            cause = f"{blocked.name} cannot reach {what} here ({where})"
        else:
            cause = "the others reach this one, but not all at the same address"
        opening = f"let TCP port {port} in" if pinned else "open one TCP port and name it as bridge_port in [job]"
        remedy = f"on at least one host, {opening}; if a router forwards the port, set that host's `address`"
        yield Finding(f"the bridge needs one host that all others can dial, but {cause}", remedy, (target.name,))
