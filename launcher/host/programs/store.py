"""A c10d rendezvous store for a host that takes no rank."""

from __future__ import annotations

import sys
import time

from launcher.host.net.sockets import listen


def main() -> None:
    from torch.distributed import TCPStore

    address, port = sys.argv[1], int(sys.argv[2])
    # Left to itself the store listens on every address, and it has no authentication.
    descriptor = listen(address, port).detach()
    store = TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor)
    print(f"c10d store on {address} port {store.port}")
    while True:
        time.sleep(3600)
