"""What supervisors and the hub tell each other about a job's shared paths. The files go from host to host."""

from collections.abc import Sequence
from typing import NamedTuple, Optional

from launcher.contract.status import Endpoint

MAX_HOSTS = 256  # every order names them all


class ShareReport(NamedTuple):
    where: Endpoint
    identity: int  # of this supervisor
    listing: int = 0  # rises whenever its list of files changes
    done: str = ""  # the last round that it has finished
    error: Optional[str] = None  # why it could not


class ShareOrder(NamedTuple):
    peers: dict[str, ShareReport]
    # While no rank runs, a round brings all hosts to the same files. With "", they copy in the background.
    round: str = ""
    succeeded: bool = False  # every rank ended well, so no save was cut short


def is_under(name: str, paths: Sequence[str]) -> bool:
    return any(name == path or name.startswith(f"{path}/") for path in paths)


def outermost(paths: Sequence[str]) -> tuple[str, ...]:
    distinct = dict.fromkeys(paths)
    return tuple(path for path in distinct if not is_under(path.rpartition("/")[0], paths))
