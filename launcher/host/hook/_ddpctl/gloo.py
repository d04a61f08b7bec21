"""Has Gloo listen on the address that ddpctl proved.

GLOO_SOCKET_IFNAME can only name an interface, and Gloo then takes its first address. On macOS and Windows that is
usually an IPv6 link-local one, whose zone means another interface to a peer, so the group never forms. torch has no
variable for an address, and `init_process_group` ignores Gloo's options, so they are given to the constructor.
"""

from __future__ import annotations

import os

from . import C10D, after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install() -> None:
    address, _, interface = os.environ.get("DDPCTL_GLOO_ADDRESS", "").partition(" ")
    if address:
        after_import(C10D, lambda c10d: _bind(c10d, address, interface))


def _bind(c10d: Any, address: str, interface: str) -> None:
    if not c10d.is_gloo_available():
        return
    gloo = c10d.ProcessGroupGloo
    construct, options_class = gloo.__init__, gloo._Options

    def __init__(self: Any, store: Any, rank: int, size: int, *args: Any, **kwargs: Any) -> None:
        given = [*args, *kwargs.values()]
        script_chose = os.environ.get("GLOO_SOCKET_IFNAME") != interface
        if script_chose or any(isinstance(each, options_class) for each in given):
            construct(self, store, rank, size, *args, **kwargs)
            return
        options = options_class()
        options._devices = [gloo.create_device(hostname=address)]
        if given:
            options._timeout = given[0]
        construct(self, store, rank, size, options)

    gloo.__init__ = __init__
