"""Reading what the hook's extension `groups` writes about one attempt's processes."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Mapping

from launcher.contract.groups import GroupCall
from launcher.contract.plan import HostPlan
from launcher.contract.records import from_data
from launcher.host.runs import stacks
from launcher.host.runs.rundir import RunDir, names_in

MAX_CALLS = 48  # a report must fit into one message
READ_EVERY = 1.0  # once the group has formed
INIT_WAIT = 8.0  # from importing torch to calling `init_process_group`, in a script that is going to
STARTING = 40.0  # later imports of torch are those of helpers, such as a DataLoader's workers
JUDGED_AFTER = 6.0  # by then the hub has ended a job whose groups are wrong


class GroupWatch:
    def __init__(self, run: RunDir, host: HostPlan, *, bridged: bool) -> None:
        self.formed = False  # a process has joined the group that the launch describes
        self.forming = False  # it is too early to say that the job is up
        self.calls: tuple[GroupCall, ...] = ()  # only those that the hub must judge
        self._run, self._host, self._bridged = run, host, bridged
        self._launched: dict[str, Mapping[str, str]] = {}
        self._files: dict[str, tuple[float, GroupCall | None]] = {}  # when each changed, and its call
        self._stamps: dict[str, tuple[int, int]] = {}
        self._began, self._read_at = time.monotonic(), 0.0

    @property
    def is_unused(self) -> bool:
        """Whether torch was imported on this host, and no process has called `init_process_group`."""
        return bool(self._files) and not any(call for _, call in self._files.values())

    def expect(self, source: str, env: Mapping[str, str]) -> None:
        """Note the variables that a rank is about to be started with."""
        self._launched = {**self._launched, source: env}

    def read(self) -> None:
        now = time.monotonic()
        if self.formed and now - self._read_at < READ_EVERY:
            return
        self._read_at = now
        with contextlib.suppress(OSError):
            for name in names_in(self._run.stacks):
                if name.endswith((".group", ".torch")) and name.partition(".")[0] in self._launched:
                    with contextlib.suppress(OSError, ValueError):
                        self._read_file(name, now)
        calls = [(at, call) for at, call in self._files.values() if call and not call.failed]
        self.formed = self.formed or any(call.joined and call.as_launched for _, call in calls)
        self.calls = tuple(call for _, call in calls if call.waiting or not self.formed)[:MAX_CALLS]
        callers = {call.source for _, call in self._files.values() if call}
        imports = [at for name, (at, _) in self._files.items() if name.partition(".")[0] not in callers]
        is_about_to_call = any(now - at < INIT_WAIT and at - self._began < STARTING for at in imports)
        is_in_doubt = any(not call.as_launched and (not call.joined or now - at < JUDGED_AFTER) for at, call in calls)
        self.forming = not self.formed and (is_about_to_call or is_in_doubt)

    def _read_file(self, name: str, now: float) -> None:
        path = os.path.join(self._run.stacks, name)
        status = os.stat(path)
        if self._stamps.get(name) != (status.st_mtime_ns, status.st_size):
            with open(path, encoding="utf-8") as file:
                data = json.load(file)
            self._files[name] = now, data and self._completed(from_data(GroupCall, data), name.partition(".")[0])
            self._stamps[name] = status.st_mtime_ns, status.st_size

    def _completed(self, call: GroupCall, source: str) -> GroupCall:
        env = self._launched[source]
        at_master = (call.address, str(call.port)) == (env.get("MASTER_ADDR"), env.get("MASTER_PORT"))
        same_numbers = (str(call.rank), str(call.world)) == (env.get("RANK"), env.get("WORLD_SIZE"))
        # The bridge has a store of its own, whatever address the script names.
        at_master = at_master or (self._bridged and same_numbers)
        return call._replace(
            source=source,
            host=self._host.name,
            machine=self._host.machine or self._host.name,
            is_child=call.pid != stacks.hooked_pid(self._run, source),
            at_master=at_master,
            as_launched=same_numbers and (at_master or call.address is None),
        )
