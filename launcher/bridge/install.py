"""Putting the bridge in place of the backend that a script names.

`init_process_group` and `new_group` stay as they are. Two functions that they call are replaced: the one that finds
the store, and the one that makes a group. So it does not matter who has imported or wrapped the public names.
"""

from __future__ import annotations

import atexit
import datetime
import inspect
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .channel import Channel
from .drift import DriftWatch
from .group import BACKEND, Group
from .island import Island
from .layout import VARIABLE, Layout, unsupported_torch
from .mesh import BridgeError, Mesh
from .messages import Messages
from .notes import Notes
from .pace import watch_pace
from .store import Store

EXIT_WAIT = 2.0


def install() -> None:
    Bridge(Layout.parse(os.environ[VARIABLE]), int(os.environ["RANK"])).install()


class Bridge:
    """One process's bridge. It connects at the first `init_process_group`, and lasts until the process exits."""

    def __init__(self, layout: Layout, rank: int) -> None:
        self._layout, self._rank = layout, rank
        self._native_group, self._native_rendezvous = c10d._new_process_group_helper, c10d.rendezvous
        self._mesh = Mesh(layout, rank)
        self._messages = Messages(self._mesh)
        self._store: Store | None = None
        self._worlds = 0  # how many default groups there have been
        self._world_channels: list[Channel] = []
        self._groups: list[Group] = []
        self._nccl = False  # whether the group that is being made may use it

    def install(self) -> None:
        c10d._new_process_group_helper, c10d.rendezvous = self._make_group, self._rendezvous
        warnings.filterwarnings("ignore", "Attempted to get default timeout for nccl backend")

    def _rendezvous(self, url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
        size = _given("world_size", world_size, url, len(self._layout.hosts))
        if size == 1 != len(self._layout.hosts):
            yield from self._native_rendezvous(url, rank, world_size, **options)
            return
        self._require_planned(_given("rank", rank, url, self._rank), size)
        store = self._connect(options["timeout"])
        yield dist.PrefixStore(f"world {self._worlds}", store), self._rank, len(self._layout.hosts)

    def _make_group(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        given = inspect.signature(self._native_group).bind(*args, **kwargs).arguments
        ranks, backend = given["global_ranks_in_group"], given["backend"]
        is_apart = self._is_apart(ranks, given["group_size"], backend)
        if not ranks and not is_apart:
            self._require_planned(given["group_rank"], given["group_size"])
            self._connect(given["timeout"])
            self._worlds += 1
        if is_apart or self._fits_an_island(ranks, backend):
            return self._native_group(*args, **kwargs)  # type: ignore[no-any-return]
        self._nccl = dist.is_nccl_available() and ("nccl" in backend or backend == dist.Backend.UNDEFINED)
        group, store = self._native_group(**{**given, "backend": BACKEND, "backend_options": None, "device_id": None})
        if isinstance(group, Group):
            # Scripts and frameworks test the backend's name, so it stays the one that they asked for.
            c10d._world.pg_map[group] = (backend, store)
            c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(backend))
        return group, store

    def _is_apart(self, ranks: list[int], size: int, backend: str) -> bool:
        """Whether the group is a process's own, or part of a default group that is not the bridge's."""
        if not ranks:
            return backend == "fake" or size == 1 != len(self._layout.hosts)
        return not isinstance(dist.group.WORLD, Group)

    def _fits_an_island(self, ranks: list[int], backend: str) -> bool:
        """Whether the backend that the script names can do the group's work. No `ranks` means all of them."""
        # A Mac's tensors may be on MPS, and a script may name NCCL on a host that lacks it.
        has_nccl = dist.is_nccl_available() and "nccl" in backend and torch.cuda.is_available()
        usable = sys.platform != "darwin" and ("nccl" not in backend or has_nccl)
        members = set(ranks or range(len(self._layout.hosts)))
        return usable and len(ranks) != 1 and any(members <= set(island) for island in self._layout.islands)

    def _require_planned(self, rank: int, size: int) -> None:
        if (rank, size) != (self._rank, len(self._layout.hosts)):
            raise BridgeError(
                f"ddpctl's bridge does not support a script that numbers its own ranks: this is rank {self._rank} of"
                f" {len(self._layout.hosts)}, and init_process_group was given rank {rank} of {size}"
            )

    def _connect(self, timeout: datetime.timedelta) -> Store:
        if self._store is None:
            if problem := unsupported_torch(torch.__version__):
                raise BridgeError(problem)
            dist.Backend.register_backend(BACKEND, self._construct, extended_api=True, devices=["cpu"])
            atexit.register(self._close, os.getpid())
            self._store, notes = Store(self._layout), Notes(self._layout.notes)
            DriftWatch(self._mesh, notes).install()
            self._mesh.waited = lambda: sum(channel.waited() for channel in self._world_channels)
            self._mesh.connect(timeout.total_seconds())
            if self._rank == 0:
                threading.Thread(target=watch_pace, args=(self._mesh, notes), name="bridge pace", daemon=True).start()
        self._store.set_timeout(timeout)
        return self._store

    def _construct(self, options: Any, _: Any) -> Group:
        name, listed = options.group_id, list(options.global_ranks_in_group)
        ranks = listed or list(range(len(self._layout.hosts)))
        label = f"the group of ranks {listed}" if listed else "the default group"
        channel = Channel(self._mesh, f"group {self._worlds}.{name}", label, ranks, options.timeout.total_seconds())
        if len(ranks) == len(self._layout.hosts):
            self._world_channels.append(channel)
        island = Island(channel, options.store, nccl=self._nccl)
        self._groups.append(Group(channel, island, self._messages, name, options.store))
        return self._groups[-1]

    def _close(self, pid: int) -> None:
        """End the bridge's threads. One that is inside torch when Python shuts down would abort the process."""
        if pid == os.getpid():
            self._mesh.close()
            for group in self._groups:
                group.close()
            deadline = time.monotonic() + EXIT_WAIT
            for thread in threading.enumerate():
                if thread.name.startswith("bridge "):
                    thread.join(max(0.0, deadline - time.monotonic()))


def _given(name: str, argument: int, url: str, planned: int) -> int:
    """Read the rank or the world size from where torch does: the argument, the URL, or the environment."""
    if argument >= 0:
        return argument
    return int(dict(parse_qsl(urlparse(url).query)).get(name, os.environ.get(name.upper(), planned)))
