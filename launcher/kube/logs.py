"""Reading pods' logs. A cursor for each pod lets a broken stream go on with no line lost or repeated."""

import contextlib
import heapq
import io
import itertools
import logging
import queue
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from launcher.contract import wording
from launcher.contract.errors import ConfigError, Finding, Refused
from launcher.contract.events import Lines
from launcher.contract.pods import ORDER_SOURCE, PodSettings
from launcher.kube.kubectl import Kubectl
from launcher.kube.names import CONTAINER
from launcher.kube.snapshot import Pod, Snapshot, unix_time

_LINE = re.compile(r"^(\d{4}-\S+) (?:\[(\d+|ddpctl|torchrun|hub)(?:/(\d+))?\] )?(.*)$", re.MULTILINE)
_TRIES = 3

log = logging.getLogger(__name__)


class Line(NamedTuple):
    stamp: str
    host: str
    source: str
    attempt: int
    text: str


class Cursor:
    """Skips the lines that a new stream repeats, since `--since-time` counts in whole seconds."""

    def __init__(self) -> None:
        self._stamp, self._seen, self._skip = "", 0, 0
        self._resuming = False

    def resume(self) -> list[str]:
        self._skip, self._resuming = self._seen, bool(self._stamp)
        return [f"--since-time={self._stamp}"] if self._stamp else []

    def fresh(self, lines: Iterable[Line]) -> Iterator[Line]:
        for line in lines:
            if self._resuming and (line.stamp < self._stamp or (line.stamp == self._stamp and self._skip)):
                if line.stamp == self._stamp:
                    self._skip -= 1
                continue
            self._resuming = False
            self._stamp, self._seen = line.stamp, self._seen + 1 if line.stamp == self._stamp else 1
            yield line


def parse(text: str, host: str) -> list[Line]:
    """Split a pod's log into lines. One with no tag came from the pod's Python itself, and gets the source `pod`."""
    return [
        Line(at, host, source or "pod", int(attempt or 0), rest) for at, source, attempt, rest in _LINE.findall(text)
    ]


def chosen(settings: PodSettings, rank: int | None, host: str | None) -> list[int]:
    """The indexes of the pods that --rank and --host leave."""
    indexes = range(settings.nodes)
    if rank is not None and rank not in range(settings.nodes * settings.procs):
        raise ConfigError(
            Finding(f"there is no rank {rank}", f"choose from 0 to {settings.nodes * settings.procs - 1}")
        )
    if host is not None and host.lower() not in map(settings.host, indexes):
        raise ConfigError(
            Finding(f"there is no host {host}", f"choose from {wording.some([*map(settings.host, indexes)])}")
        )
    return [
        i
        for i in indexes
        if (rank is None or rank in settings.ranks(i)) and (host is None or host.lower() == settings.host(i))
    ]


def gathered(lines: Iterable[Line]) -> Iterator[Lines]:
    """Blocks of lines from one source. The hub's orders go to the debug log instead."""
    for (host, source), group in itertools.groupby(lines, lambda line: (line.host, line.source)):
        run = list(group)
        if source == ORDER_SOURCE:
            for line in run:
                log.debug("%s: hub order: %s", host, line.text)
            continue
        yield Lines(host, source, "".join(f"{line.text}\n" for line in run), unix_time(run[0].stamp))


def in_order(logs: Iterable[list[Line]], tail: int | None) -> list[Line]:
    """Merge the logs by time, keeping the last `tail` lines of each source."""
    lines = list(heapq.merge(*logs, key=lambda line: unix_time(line.stamp)))
    if tail is None:
        return lines
    left = Counter((line.host, line.source) for line in lines)
    kept = []
    for line in lines:
        left[line.host, line.source] -= 1
        if left[line.host, line.source] < tail:
            kept.append(line)
    return kept


def read(
    kubectl: Kubectl, settings: PodSettings, pods: Sequence[Pod], *options: str
) -> dict[str, list[Line] | Finding]:
    """The pods' logs, by name. A pod whose node does not answer gives a warning."""

    def one(pod: Pod) -> list[Line] | Finding:
        host = settings.host(pod.index)
        try:
            return parse(kubectl.run(*_arguments(pod), *options), host)
        except Refused as error:
            return Finding(f"its log cannot be read: {error.findings[0].message}", None, (host,), "warning")

    started = [pod for pod in pods if pod.has_log]
    with ThreadPoolExecutor(16) as pool:
        return dict(zip((pod.name for pod in started), pool.map(one, started), strict=True))


def _arguments(pod: Pod) -> list[str]:
    return ["logs", pod.name, f"--container={CONTAINER}", "--timestamps"]


class Streams:
    """One `kubectl logs --follow` for each pod. An empty list in `arrivals` says that a stream has ended."""

    def __init__(self, kubectl: Kubectl) -> None:
        self.arrivals: queue.Queue[list[Line] | Finding] = queue.Queue(256)
        self.unread: list[list[Line] | Finding] = []  # what `close` found, for whoever attaches again
        self._kubectl = kubectl
        self._streams: dict[str, _Stream] = {}

    @property
    def idle(self) -> bool:
        return not any(stream.open for stream in self._streams.values()) and self.arrivals.empty()

    def skip(self, pod: str, lines: list[Line]) -> None:
        for _ in self._stream(pod).cursor.fresh(lines):
            pass

    def attach(self, snapshot: Snapshot, pods: Iterable[Pod]) -> None:
        for pod in pods:
            stream = self._stream(pod.name)
            if pod.has_log and not stream.open and not stream.complete:
                stream.start(pod, snapshot.settings.host(pod.index))

    def close(self) -> None:
        for stream in self._streams.values():
            stream.kill()
        while not self.idle:
            with contextlib.suppress(queue.Empty):
                self.unread.append(self.arrivals.get(timeout=0.01))

    def _stream(self, pod: str) -> "_Stream":
        return self._streams.setdefault(pod, _Stream(self._kubectl, self.arrivals))


class _Stream:
    def __init__(self, kubectl: Kubectl, arrivals: "queue.Queue[list[Line] | Finding]") -> None:
        self.cursor = Cursor()
        self.open = self.complete = False
        self._kubectl, self._arrivals = kubectl, arrivals
        self._failures = 0

    def start(self, pod: Pod, host: str) -> None:
        self._process = self._kubectl.start(*_arguments(pod), "--follow", *self.cursor.resume())
        self.open = True
        threading.Thread(target=self._pump, args=(pod, host), daemon=True).start()

    def kill(self) -> None:
        if self.open:
            self._process.kill()

    def _pump(self, pod: Pod, host: str) -> None:
        rest = b""
        with self._process as process:
            assert isinstance(process.stdout, io.BufferedReader)
            while data := process.stdout.read1(2**16):
                whole, _, rest = (rest + data).rpartition(b"\n")
                if lines := list(self.cursor.fresh(parse(whole.decode(errors="replace"), host))):
                    self._failures = 0
                    self._arrivals.put(lines)
        if process.returncode:
            self._failures += 1
        if process.returncode and self._failures == _TRIES:
            remedy = f"`kubectl logs {pod.name}` says why"
            self._arrivals.put(Finding("its log cannot be read", remedy, (host,), "warning"))
        # Only a stream that began after the pod's end is sure to have reached the end of its log.
        self.complete = pod.ended and (process.returncode == 0 or self._failures >= _TRIES)
        self._arrivals.put([])
        self.open = False
