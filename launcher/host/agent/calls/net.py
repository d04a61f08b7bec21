"""Testing connections to other hosts."""

from collections.abc import Sequence
from typing import Optional

from launcher.contract.probes import Dial, Reach
from launcher.host.agent.session import Session
from launcher.host.net.probes import reach_all
from launcher.host.net.sockets import connect

CONNECT_TIMEOUT = 4.0


def dial(session: Session, dials: Sequence[Dial], hasty: bool = False) -> list[Reach]:
    """Dials other hosts' agents, all at once."""
    return reach_all(dials, hasty=hasty)


def probe_port(session: Session, address: str, port: int) -> Optional[str]:
    """Opens a TCP connection and closes it. Returns why that failed, or None if it worked."""
    try:
        connect(address, port, CONNECT_TIMEOUT).close()
    except OSError as error:
        return error.strerror or str(error)
    return None
