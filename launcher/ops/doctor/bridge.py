"""The doctor's view of the bridge: paths that are closed to Gloo are no fault where a launch would go around them."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from launcher.contract.errors import Finding, Refused
from launcher.contract.status import Measurement
from launcher.diagnose.checks import Needs
from launcher.diagnose.paths import check_network
from launcher.ops.context import Context
from launcher.ops.doctor.paths import find_paths
from launcher.ops.launch.bridge import bridge_if_known, bridge_instead
from launcher.plan import bridge
from launcher.plan.bridge import Bridging
from launcher.plan.network import Network, Reaches, Site


@dataclass(frozen=True)
class Route:
    network: Network | None
    reaches: Reaches = field(default_factory=dict)  # empty if there are no paths of Gloo's to measure
    findings: Sequence[Finding] = ()
    measurements: Sequence[Measurement] = ()
    could_bridge: bool = False  # if one port were open


def find_route(context: Context, sites: Sequence[Site], needs: Needs) -> Route:
    """Find the network that a launch would use, with or without the bridge."""
    if not bridge.applies(context.config, sites, needs):
        return Route(*find_paths(context, sites))
    try:
        if known := bridge_if_known(context, sites):
            return _through(known)
    except Refused as refusal:
        return Route(None, findings=refusal.findings)
    network, reaches = find_paths(context, sites)
    faults = check_network(sites, None, reaches, network) if network and reaches else ()
    if network is None or any(fault.severity == "error" for fault in faults):
        with contextlib.suppress(Refused):  # the paths' own findings say more
            return _through(bridge_instead(context, sites, ()))
    return Route(network, reaches, could_bridge=True)


def _through(bridging: Bridging) -> Route:
    value = {
        "reason": bridging.reason,
        "gates": {name: str(gate) for name, gate in bridging.gates.items()},
        "islands": [[site.name for site in sites] for sites in bridging.islands],
    }
    return Route(bridging.network, measurements=[Measurement("bridge", True, bridge.describe(bridging), value)])
