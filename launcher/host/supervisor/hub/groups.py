"""Finding, in the calls of all hosts, a group that cannot form, separate worlds, or collectives that do not match."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Callable

from launcher.contract import wording
from launcher.contract.groups import Collective, GroupCall, GroupTrouble

MAX_PLACES = 6
DEFAULT_GROUP = "0"  # torch's name for it
SMALL = 2**16  # elements, which even a slow link carries at once
SAME_SIZE = ("all_reduce", "broadcast", "reduce")  # the others may take tensors of different sizes

USE_THE_LAUNCH = (
    "call init_process_group with only a backend, and set none of MASTER_ADDR, MASTER_PORT, RANK and WORLD_SIZE"
)
IF_MEANT = "If it is meant, pass --env DDPCTL_GROUP_CHECK=off"
ONE_WORLD = (
    "start the training script itself, and let it read RANK, WORLD_SIZE and MASTER_ADDR in place of calling mp.spawn;"
    " or give torchrun --nnodes=$GROUP_WORLD_SIZE --node-rank=$NODE_RANK --master-addr=$MASTER_ADDR"
    " --master-port=$MASTER_PORT in place of any --standalone, --master-port and --rdzv options of its own"
)
SAME_COLLECTIVES = (
    "make every rank call the same collectives in the same order. With uneven data, give all ranks the same number of"
    " batches (DistributedSampler does), or put the loop inside DDP's `with model.join():`"
)


def find_trouble(calls: Sequence[GroupCall], ranks: int, *, formed: bool) -> GroupTrouble | None:
    """`ranks` counts those that were launched. With `formed`, they have joined the group that the launch describes."""
    if formed:
        return _mismatch([call for call in calls if call.as_launched])
    return _split(calls, ranks) or _cannot_form([call for call in calls if not call.joined], ranks) or _mismatch(calls)


def find_leaver(calls: Sequence[GroupCall], left: Mapping[int, str], ranks: int) -> GroupTrouble | None:
    """Finds a rank that exited with 0, while all that remain wait in one collective. `left` has each one's host.

    On macOS and Windows, Gloo does not tell a waiting rank that its peer is gone.
    """
    stuck = {
        call: collective
        for call in calls
        for collective in call.waiting[:1]
        if call.as_launched and call.rank not in left and collective.group == DEFAULT_GROUP
    }
    if not left or len({call.rank for call in stuck}) + len(left) < ranks:
        return None
    if len({collective.number for collective in stuck.values()}) != 1:
        return None
    rank, collective = min(left), next(iter(stuck.values()))
    return GroupTrouble(
        headline=f"rank {rank} on {left[rank]} exited with code 0 while others still needed it",
        summary="it left early",
        remedy=SAME_COLLECTIVES,
        places=_places(list(stuck), lambda call: f"{_kind(stuck[call])} at {call.waiting_at}"),
        host=left[rank],
        rank=rank,
        # Otherwise it may have done its part, and the others may still be sending to each other.
        certain=len(stuck) == 1 or (collective.size <= SMALL and collective.name in (*SAME_SIZE, "barrier")),
        repeats=False,
    )


def _split(calls: Sequence[GroupCall], ranks: int) -> GroupTrouble | None:
    roots = [call for call in calls if call.rank == 0 and call.joined]
    shared = [call for call in calls if call.at_master and call.world >= ranks]
    has_common_group = bool(shared) and sum(call.rank == 0 for call in shared) <= 1
    if len({call.source for call in roots}) < 2 or has_common_group:
        return None
    return GroupTrouble(
        headline="it split into separate worlds",
        summary=f"{len(roots)} processes are each rank 0 of a group of their own, so these groups share no gradients",
        remedy=f"{ONE_WORLD}. {IF_MEANT}",
        places=_places(roots, _how_called),
        certain=not all(call.by_library for call in roots),
    )


def _cannot_form(joining: Sequence[GroupCall], ranks: int) -> GroupTrouble | None:
    deviating = [call for call in joining if not call.as_launched]
    if not deviating:
        return None
    machines_of_rank_0 = {call.machine for call in joining if call.rank == 0}
    alone = [call for call in joining if _is_loopback(call.address) and call.machine not in machines_of_rank_0]
    everyone_waits = len({call.source for call in joining}) == ranks
    # A process that starts others may yet start the missing ones.
    no_more_come = everyone_waits and not any(call.is_child for call in joining)
    if alone and machines_of_rank_0 and len({call.rank for call in joining}) == joining[0].world:
        first, reason = alone[0], f"{alone[0].host} looks for rank 0 at {alone[0].address}, which is that host itself"
    else:
        first, reason = deviating[0], _contradiction(joining) if no_more_come else ""
    if not reason and not everyone_waits:
        return None
    return GroupTrouble(
        headline="its process group cannot form" if reason else "its process group has not formed",
        summary=reason or "the script does not use the address, port, rank and world size that ddpctl gave it",
        remedy=USE_THE_LAUNCH,
        places=_places(joining, _how_called),
        host=first.host,
        rank=int(first.source),
        certain=bool(reason),
    )


def _contradiction(calls: Sequence[GroupCall]) -> str:
    """Says why these calls, which are all that there will be, cannot make one group. Empty if they can."""
    numbers, world = [call.rank for call in calls], calls[0].world
    if any(call.address is None for call in calls):
        return ""
    if len({call.world for call in calls}) > 1:
        return "the ranks disagree on the world size"
    if len(set(numbers)) < len(numbers):
        return f"several processes call themselves rank {max(numbers, key=numbers.count)}"
    if world > len(calls):
        return f"the script waits for {world} ranks, but the job has {len(calls)}"
    return "the ranks use different ports" if len({call.port for call in calls}) > 1 else ""


def _mismatch(calls: Sequence[GroupCall]) -> GroupTrouble | None:
    if sum(call.rank == 0 for call in calls) > 1:  # separate worlds give their groups the same names
        return None
    meetings: dict[tuple[str, int], dict[GroupCall, Collective]] = {}
    for call in calls:
        for collective in call.waiting:
            meetings.setdefault((collective.group, collective.number), {})[call] = collective
    for _, meeting in sorted(meetings.items()):
        if len({_kind(collective) for collective in meeting.values()}) > 1:
            return _describe_mismatch(meeting)
    return None


def _describe_mismatch(meeting: dict[GroupCall, Collective]) -> GroupTrouble:
    names = sorted({collective.name for collective in meeting.values()})
    kinds = [_kind(collective) for collective in meeting.values()]
    odd = min(meeting, key=lambda call: (kinds.count(_kind(meeting[call])), call.rank))
    return GroupTrouble(
        headline="its ranks wait for each other in different collectives",
        summary=f"the ranks called {' and '.join(names)} {'at the same step' if names[1:] else 'with different sizes'}",
        remedy=SAME_COLLECTIVES if names[1:] else "give the tensor the same size on every rank",
        places=_places(list(meeting), lambda call: f"{_kind(meeting[call])} at {call.waiting_at}"),
        host=odd.host,
        rank=int(odd.source),
        repeats=False,
    )


def _kind(collective: Collective) -> str:
    size = f" of {wording.counted(collective.size, 'element')}" if collective.name in SAME_SIZE else ""
    return collective.name + size


def _how_called(call: GroupCall) -> str:
    where = f"{call.address}:{call.port}" if call.port else call.address or "a store of its own"
    backend = f"{call.backend}, " if call.backend else ""
    return f"init_process_group ({backend}world size {call.world}, on {where}) at {call.place}"


def _places(calls: Sequence[GroupCall], describe: Callable[[GroupCall], str]) -> tuple[str, ...]:
    alike: dict[str, list[GroupCall]] = {}
    for call in sorted(calls, key=lambda call: (call.rank, call.host)):
        alike.setdefault(describe(call), []).append(call)
    return tuple(
        f"{wording.ranks(call.rank for call in own)} on {wording.some(list({c.host: c for c in own}))}: {text}"
        for text, own in list(alike.items())[:MAX_PLACES]
    )


def _is_loopback(address: str | None) -> bool:
    return address is not None and (address in ("localhost", "::1", "0.0.0.0") or address.startswith("127."))
