"""How the processes of a job call `init_process_group`, and what may be wrong with that."""

from typing import NamedTuple, Optional


class Collective(NamedTuple):
    group: str
    number: int  # counts the group's collectives, so it is equal on ranks that are in the same one
    name: str
    size: int  # in elements


class GroupCall(NamedTuple):
    """One process's latest call. The hook writes the first fields, and its supervisor adds the rest."""

    pid: int
    rank: int
    world: int
    address: Optional[str]  # a URL for `file://`, and None where the script passes a store
    port: Optional[int]
    backend: str = ""
    place: str = ""  # "train.py:12"
    by_library: bool = False  # a library makes a group for its own use, at an address that it chose
    joined: bool = False
    failed: bool = False
    waiting: tuple[Collective, ...] = ()  # those that it has been stuck in for some seconds
    waiting_at: str = ""

    source: str = ""  # the rank that it is, or descends from
    host: str = ""
    machine: str = ""
    is_child: bool = False
    at_master: bool = False  # it uses the launch's address and port
    as_launched: bool = False  # and its rank and world size too


class GroupTrouble(NamedTuple):
    headline: str
    summary: str
    remedy: str
    places: tuple[str, ...] = ()  # a line for each set of ranks
    host: Optional[str] = None
    rank: Optional[int] = None
    certain: bool = True  # otherwise it is only reported
    repeats: bool = True  # a restart would meet it again
