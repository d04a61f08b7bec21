"""Finding the rank that failed first, among all that failed because of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property

from launcher.contract import victims, wording
from launcher.contract.groups import GroupTrouble
from launcher.contract.history import Exited
from launcher.contract.sources import rank_of
from launcher.contract.status import Cause, CauseKind, StackGroup
from launcher.diagnose import launchers, texts
from launcher.diagnose.stacks import group_stacks, odd_one, waits_for_peers
from launcher.diagnose.tracebacks import Raised, crash_frames, last_exception, own_frame

LeftOut = Callable[[str], str | None]  # the remedy for a path that is in the project, and that a rank did not find
_OUR_SIGNALS = ("SIGTERM", "SIGKILL")
# A shell or a container exits with 128 + N when its program dies of signal N.
_PASSED_ON = {134: "SIGABRT", 137: "SIGKILL", 139: "SIGSEGV"}


class Suspicion(IntEnum):
    """Why a process may be the cause of a failure, from the strongest evidence to the weakest."""

    FAILED = auto()  # it failed without being stopped
    HELD_EXCEPTION = auto()  # we stopped it while it was handling an exception
    WAS_EXITING = auto()  # we stopped it while its interpreter was shutting down
    CRASHED_WHEN_STOPPED = auto()  # we stopped it, and it died of a signal that we did not send
    TORCHRUN_FAILED = auto()  # torchrun fails whenever one of its ranks does


@dataclass(frozen=True)
class Ending:
    """How one process ended."""

    host: str
    exited: Exited
    workdir: str = ""

    @property
    def rank(self) -> int | None:
        return rank_of(self.exited.source)

    @cached_property
    def worker(self) -> tuple[int | None, Raised] | None:
        """The rank and the exception of the worker that failed, where this rank's own command started torchrun."""
        is_launcher = self.rank is not None and launchers.is_from_torchrun(self.exited.stderr)
        return launchers.failed_worker(self.exited.stderr) if is_launcher else None

    @cached_property
    def raised(self) -> Raised | None:
        """The exception that ended the process, or that it was handling when we stopped it."""
        exited = self.exited
        if self.worker:
            return self.worker[1]
        # The log of a rank that we stopped may hold the traceback of an exception that it caught and recovered from.
        if exited.ended_by_us and exited.unwinding:
            held = last_exception(exited.unwinding.traceback or "")
            # It may also have had time to print the exception and exit.
            return held or (last_exception(exited.stderr) if exited.code == 1 else None)
        return last_exception(exited.stderr) if exited.code == 1 or exited.signal or exited.ended_by_us else None

    @property
    def is_victim(self) -> bool:
        if self.crashed and self.exited.signal != "SIGABRT":
            return False
        if self.raised:
            return self.raised.is_victim
        # An abort in C++ puts a long stack after its message.
        stderr = self.exited.stderr if self.crashed else self.exited.stderr[-2000:]
        return self.exited.code != 0 and victims.is_victim(stderr)

    @property
    def crashed(self) -> bool:
        return self.exited.signal is not None and not (self.exited.ended_by_us and self.exited.signal in _OUR_SIGNALS)

    @property
    def failed(self) -> bool:
        """Whether it failed by itself, or had an uncaught exception when we stopped it."""
        exited = self.exited
        if not exited.ended_by_us:
            return exited.code != 0 or exited.source == "rendezvous"
        return bool(exited.unwinding and exited.unwinding.uncaught and self.raised)

    @property
    def suspicion(self) -> Suspicion | None:
        """The evidence that this process caused the failure, or None if there is none."""
        exited = self.exited
        if self.is_victim:
            return None
        if self.failed:
            return Suspicion.TORCHRUN_FAILED if exited.source == "torchrun" else Suspicion.FAILED
        if not exited.ended_by_us or self.rank is None:
            return None
        if self.raised and not self.raised.message.startswith(("KeyboardInterrupt", "SystemExit: 0")):
            return Suspicion.HELD_EXCEPTION
        if exited.unwinding and exited.unwinding.exiting:
            return Suspicion.WAS_EXITING
        return Suspicion.CRASHED_WHEN_STOPPED if self.crashed else None


def find_cause(endings: Sequence[Ending], left_out: LeftOut = lambda path: None) -> Cause | None:
    hurt = [ending for ending in endings if ending.is_victim and ending.rank is not None]
    strongest = min((suspicion for ending in endings if (suspicion := ending.suspicion)), default=None)
    suspects = [ending for ending in endings if strongest and ending.suspicion is strongest]
    torchruns = [ending for ending in endings if ending.suspicion is Suspicion.TORCHRUN_FAILED]
    # Weaker evidence against a rank comes first only where there are victims to explain.
    explains_victims = bool(hurt) and strongest not in (None, Suspicion.TORCHRUN_FAILED)
    if strongest is Suspicion.FAILED or explains_victims:
        cause = _describe(_earliest(suspects), left_out)
    elif hurt:
        cause = _explain_victims(hurt, endings) or _describe(_earliest(hurt), left_out)
    elif suspects:
        weak = [ending for ending in endings if ending.suspicion]
        cause = _describe(_earliest(torchruns or weak), left_out)
    else:
        return None
    if any(victims.got_another_size(ending.exited.stderr) for ending in suspects if ending.rank == cause.rank):
        cause = _other_size(cause, endings)
    return cause._replace(victims=tuple(sorted({e.rank for e in hurt if e.rank is not None} - {cause.rank})))


def _earliest(endings: Sequence[Ending]) -> Ending:
    return min(endings, key=lambda ending: ending.exited.began)


def _other_size(cause: Cause, endings: Sequence[Ending]) -> Cause:
    """Adds Gloo's own words, and the line that each rank was at."""
    lines = (line for ending in endings for line in texts.telling_lines(ending.exited.stderr))
    said = next(filter(victims.got_another_size, lines)).removeprefix("what():").strip()
    places: dict[str, list[int]] = {}
    for ending in endings:
        if ending.rank is not None and (place := _own_line(ending)):
            places.setdefault(place, []).append(ending.rank)
    frames = tuple(f"{wording.ranks(ranks)}: {place}" for place, ranks in list(places.items())[:6])
    headline = f"rank {cause.rank} on {cause.host} was sent a tensor of another size than its own"
    return cause._replace(headline=headline, summary=said[:400], remedy=texts.remedy_for(said), frames=frames)


def _own_line(ending: Ending) -> str | None:
    """The innermost line of the user's code at which a process failed, or stood when it was stopped."""
    if ending.raised:
        frames = [frame[0] for frame in ending.raised.frames]
    else:
        frames = (ending.exited.stack or ending.exited.stderr).rpartition("Thread 0x")[2].splitlines()[::-1]
    return own_frame(frames, ending.workdir)


def group_cause(trouble: GroupTrouble) -> Cause:
    kind: CauseKind = "launch" if trouble.repeats else "hang"
    return Cause(trouble.host, trouble.rank, trouble.summary, trouble.remedy, kind, trouble.headline, trouble.places)


def hang_cause(groups: Sequence[StackGroup], silence: str) -> Cause:
    """Blame the ranks that stand apart in a job that has been silent for this long."""
    summary = f"no rank wrote anything for {silence}"
    odd = odd_one(groups)
    if len(groups) > 1 and all(map(waits_for_peers, groups)):
        places = tuple(map(_where_it_waits, groups[:6]))
        host, rank = (odd.hosts[0], odd.ranks[0]) if odd else (None, None)
        return Cause(
            host, rank, summary, texts.SAME_ORDER, "hang", "it hung with its ranks at different collectives", places
        )
    if odd is None:
        remedy = groups[0].remedy if groups else None
        return Cause(None, None, summary, remedy or "if the job is only quiet, raise hang_after", "hang", "it hung")
    headline = f"{wording.ranks(odd.ranks)} on {wording.some(odd.hosts)} hung"
    return Cause(odd.hosts[0], odd.ranks[0], summary, odd.remedy, "hang", headline, tuple(odd.stack.splitlines()[-3:]))


def _where_it_waits(group: StackGroup) -> str:
    frames = group.stack.splitlines()
    own = max((at for at, frame in enumerate(frames[:-1]) if not frame.startswith('File "torch')), default=0)
    return f"{wording.ranks(group.ranks)}: {frames[-1].rpartition(' in ')[2]}, from {frames[own]}"


def _explain_victims(hurt: Sequence[Ending], endings: Sequence[Ending]) -> Cause | None:
    """Finds the rank that left early or kept the others waiting, for a run in which only victims failed."""
    first = _earliest(hurt)
    others = [ending for ending in endings if ending.rank is not None and not ending.is_victim]
    left = [ending for ending in others if ending.exited.code == 0 and not ending.exited.ended_by_us]
    if left:
        ending = min(left, key=lambda ending: ending.exited.time)
        headline = f"rank {ending.rank} on {ending.host} exited with code 0 while others still needed it"
        remedy = "make every rank take part in the same collectives: uneven data often ends one loop early"
        return Cause(ending.host, ending.rank, "it left early", remedy, "rank", headline)
    text = first.raised.message if first.raised else first.exited.stderr
    stuck = {(e.host, e.rank): e.exited.stack for e in others if e.exited.stack and e.rank is not None}
    odd = odd_one(group_stacks(stuck, {ending.host: ending.workdir for ending in others}))
    if victims.waited_for_a_peer(text) and odd and len(odd.ranks) == 1:
        (rank,), (host,) = odd.ranks, odd.hosts
        headline = f"rank {rank} on {host} kept the others waiting until they timed out"
        frames = tuple(odd.stack.splitlines()[-3:])
        return Cause(host, rank, "it hung", odd.remedy, "hang", headline, frames)
    return None


def _describe(ending: Ending, left_out: LeftOut) -> Cause:
    exited, raised = ending.exited, ending.raised
    who = f"{wording.process(exited.source)} on {ending.host}"
    lines = texts.telling_lines(exited.stderr)
    frames: tuple[str, ...] = ()
    if ending.crashed and not (raised and exited.signal == "SIGABRT"):
        raised, frames = None, crash_frames(exited.stderr, ending.workdir)
        headline, summary, code = f"{who} was killed by {exited.signal}", f"killed by {exited.signal}", exited.code
    elif exited.ended_by_us and exited.signal in _OUR_SIGNALS:
        headline, summary, code = f"{who} failed, and was still exiting when it was stopped", "it was exiting", 1
    else:
        headline, code = f"{who} exited with code {exited.code}", exited.code or 1
        summary = lines[-1][:400] if lines else f"exited with code {exited.code}"
        if code in _PASSED_ON and not raised and not exited.ended_by_us:
            headline += f", as a shell or container does when its program is killed by {_PASSED_ON[code]}"
            frames = crash_frames(exited.stderr, ending.workdir)
    if raised and ending.worker:
        worker = "a worker" if ending.worker[0] is None else f"rank {ending.worker[0]}"
        headline = f"{worker} on {ending.host} failed under the job's own torchrun"
    if raised:
        summary, frames = raised.summary, raised.last_frames(ending.workdir)
        asked = summary.removeprefix("SystemExit: ")
        code = int(asked) if asked.isdigit() and 0 < int(asked) < 256 else code
    remedy = _remedy(ending, raised, left_out)
    return Cause(ending.host, ending.rank, summary, remedy, "rank", headline, frames, exit_code=code)


def _remedy(ending: Ending, raised: Raised | None, left_out: LeftOut) -> str | None:
    text = raised.message if raised else ending.exited.stderr
    for path in texts.missing_paths(text, ending.workdir):
        if remedy := left_out(path):
            return remedy
    if ending.exited.code == 127 and text.rstrip().endswith("not found"):
        return texts.remedy_for(text) or texts.NO_COMMAND
    if ending.exited.code == 137 and not ending.exited.ended_by_us and not raised:
        return texts.KILLED
    if ending.crashed and ending.exited.signal in ("SIGKILL", "SIGBUS"):
        return texts.KILLED if ending.exited.signal == "SIGKILL" else texts.remedy_for("killed by signal: Bus error")
    if raised and text.startswith("EOFError") and any("getpass.py" in frame[0] for frame in raised.frames):
        return texts.NO_TERMINAL
    if raised and raised.frames and (remedy := texts.missing_variable(text, raised.frames[-1][0])):
        return remedy
    if module := texts.missing_module(text):
        return texts.how_to_install(module)
    # What torch logged before may explain an error of torch's, but not the script's own.
    from_torch = text.startswith(("RuntimeError", "torch."))
    remedy = texts.remedy_for(text) or (texts.remedy_for(ending.exited.stderr) if from_torch else None)
    return remedy or (texts.VICTIM if ending.is_victim else None)
