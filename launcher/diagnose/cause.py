"""Finding the rank that failed first, among all that failed because of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from launcher.contract import victims, wording
from launcher.contract.history import Exited
from launcher.contract.status import Cause
from launcher.diagnose import texts
from launcher.diagnose.stacks import group_stacks, odd_one
from launcher.diagnose.tracebacks import Raised, crash_frames, last_exception

LeftOut = Callable[[str], bool]  # whether a path is in the project, but not on the hosts
_OUR_SIGNALS = ("SIGTERM", "SIGKILL")


@dataclass(frozen=True)
class Ending:
    """How one process ended."""

    host: str
    exited: Exited
    workdir: str = ""

    @property
    def rank(self) -> int | None:
        return int(self.exited.source) if self.exited.source.isdigit() else None

    @cached_property
    def raised(self) -> Raised | None:
        """Its own exception. A traceback in the log of a rank that we ended may be one that it caught and got over."""
        exited = self.exited
        if exited.ended_by_us and exited.unwinding:
            held = last_exception(exited.unwinding.traceback or "")
            # One that we ended may still have had time to print what it was holding.
            return held or (last_exception(exited.stderr) if exited.code == 1 else None)
        return last_exception(exited.stderr) if exited.code == 1 or exited.signal or exited.ended_by_us else None

    @property
    def is_victim(self) -> bool:
        if self.crashed and self.exited.signal != "SIGABRT":
            return False
        if self.raised:
            return self.raised.is_victim
        # An abort in C++ puts a long stack after its message.
        last_words = self.exited.stderr if self.crashed else self.exited.stderr[-2000:]
        return self.exited.code != 0 and victims.is_victim(last_words)

    @property
    def crashed(self) -> bool:
        return self.exited.signal is not None and not (self.exited.ended_by_us and self.exited.signal in _OUR_SIGNALS)

    @property
    def failed(self) -> bool:
        """By itself, or on its way to when we ended it."""
        exited = self.exited
        if not exited.ended_by_us:
            return exited.code != 0 or exited.source == "rendezvous"
        return bool(exited.unwinding and exited.unwinding.uncaught and self.raised)

    @property
    def suspicion(self) -> int | None:
        """Lower is stronger."""
        exited = self.exited
        if self.is_victim:
            return None
        if self.failed:
            return 6 if exited.source == "torchrun" else 0
        if not exited.ended_by_us or self.rank is None:
            return None
        if self.raised and not self.raised.message.startswith(("KeyboardInterrupt", "SystemExit: 0")):
            return 1
        if exited.unwinding and exited.unwinding.exiting:
            return 2
        return 3 if self.crashed else None


def find_cause(endings: Sequence[Ending], left_out: LeftOut = lambda path: False) -> Cause | None:
    hurt = [ending for ending in endings if ending.is_victim and ending.rank is not None]
    suspects = [(suspicion, ending) for ending in endings if (suspicion := ending.suspicion) is not None]
    # Weak signs count only where something has to explain the victims.
    ranked = sorted(
        (item for item in suspects if item[0] == 0 or (hurt and item[0] < 6)),
        key=lambda item: (item[0], item[1].exited.began),
    )
    if ranked:
        cause = _describe(ranked[0][1], left_out)
    elif hurt:
        cause = _explain_victims(hurt, endings) or _describe(min(hurt, key=lambda e: e.exited.began), left_out)
    elif suspects:
        cause = _describe(min(suspects, key=lambda item: (item[0] != 6, item[1].exited.began))[1], left_out)
    else:
        return None
    return cause._replace(victims=tuple(sorted({e.rank for e in hurt if e.rank is not None} - {cause.rank})))


def _explain_victims(hurt: Sequence[Ending], endings: Sequence[Ending]) -> Cause | None:
    """Nobody failed in their own right: a rank left early, or kept the others waiting."""
    first = min(hurt, key=lambda ending: ending.exited.began)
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
    if raised:
        summary, frames = raised.summary, raised.last_frames(ending.workdir)
        asked = summary.removeprefix("SystemExit: ")
        code = int(asked) if asked.isdigit() and 0 < int(asked) < 256 else code
    return Cause(
        ending.host, ending.rank, summary, _remedy(ending, raised, left_out), "rank", headline, frames, (), code
    )


def _remedy(ending: Ending, raised: Raised | None, left_out: LeftOut) -> str | None:
    text = raised.message if raised else ending.exited.stderr
    for path in texts.missing_paths(text, ending.workdir):
        if left_out(path):
            return f'{path} is in the project, but the sync left it out: add "{path}" to [sync] include'
    if ending.crashed and ending.exited.signal in ("SIGKILL", "SIGBUS"):
        return texts.KILLED if ending.exited.signal == "SIGKILL" else texts.remedy_for("killed by signal: Bus error")
    if module := texts.missing_module(text):
        return f"install {module.partition('.')[0]} for the Python that `ddpctl plan` shows, or set [job] requirements"
    # What torch logged before may explain an error of torch's, but not the script's own.
    from_torch = text.startswith(("RuntimeError", "torch."))
    remedy = texts.remedy_for(text) or (texts.remedy_for(ending.exited.stderr) if from_torch else None)
    return remedy or (texts.VICTIM if ending.is_victim else None)
