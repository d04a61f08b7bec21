"""The agent: it answers a controller's calls on stdin and stdout, and ends when the controller disconnects."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import queue
import select
import sys
import threading
import time

from launcher.contract.errors import MOVE_STATE, DdpctlError, Finding
from launcher.contract.framing import Frame, FrameReader, pack
from launcher.contract.records import decoder
from launcher.host import system as systems
from launcher.host.agent.session import Session
from launcher.host.system import System

BEAT = 1.0
# A controller that is cut off closes nothing, and must not hold its claim on a job for ever.
LEASE = 30.0
# An agent whose first call is one of these is unlikely to launch, and saves itself the fork server.
LOOKING_CALLS = ("runs.view", "runs.views", "runs.stop")
# An agent that launches needs these. Imported first, they are there already in a supervisor that is forked from it.
SHARED_WITH_SUPERVISOR = ("launcher.host.runs.logfiles", "launcher.host.runs.cleanup", "launcher.host.net.sockets")


class Agent:
    def __init__(self, system: System, library: str, state: str) -> None:
        # Take the channel off descriptors 0 and 1, where a child or a stray print could reach it.
        self._input, self._output = os.dup(0), os.dup(1)
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)
        self._session = Session(system, library, state)
        self._requests: queue.Queue[Frame | None] = queue.Queue(maxsize=4)
        self._writing = threading.Lock()
        self._waiting_since: float | None = None
        self._lease = LEASE
        self._frames = FrameReader(self._read)

    def greet(self) -> None:
        self._send(pack({"identity": self._session.identity()}))

    def may_launch(self) -> bool:
        """Judge by the first call, if that comes within a beat. It starts no thread, and works only on POSIX."""
        if not select.select([self._input], [], [], BEAT)[0] or not (first := self._frames.next()):
            return True
        if "call" in first.head:
            self._requests.put(first)
        return first.head.get("call") not in LOOKING_CALLS

    def serve(self) -> None:
        closing = self._session.closing
        worker = threading.Thread(target=self._work, daemon=True)
        worker.start()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()
        while not closing.wait(BEAT):
            since = self._waiting_since
            if since and time.monotonic() - since > self._lease:
                closing.set()
        with contextlib.suppress(queue.Full):
            self._requests.put_nowait(None)
        worker.join(5)
        self._session.cleanup.close()

    def _listen(self) -> None:
        try:
            while frame := self._frames.next():
                if "call" in frame.head:
                    self._requests.put(frame)
        finally:
            self._session.closing.set()

    def _read(self) -> bytes:
        self._waiting_since = time.monotonic()
        try:
            return os.read(self._input, 2**18)
        except OSError:
            return b""
        finally:
            self._waiting_since = None

    def _beat(self) -> None:
        while not self._session.closing.wait(BEAT):
            self._send(pack({}))

    def _work(self) -> None:
        while (request := self._requests.get()) and not self._session.closing.is_set():
            self._lease = max(LEASE, request.head.get("stall", 0))
            self._send(self._answer(request))

    def _answer(self, request: Frame) -> bytes:
        try:
            return pack({"result": self._call(request)})
        except DdpctlError as error:
            return pack({"findings": error.findings})
        except OSError as error:
            return pack({"findings": [_explain(error, self._session.state)]})
        except Exception as error:
            import traceback

            message = f"ddpctl's agent failed in {request.head['call']}: {error!r}"
            finding = Finding(message, "report this, with --verbose's output")
            return pack({"findings": [finding], "traceback": traceback.format_exc()})

    def _call(self, request: Frame) -> object:
        module, _, name = request.head["call"].partition(".")
        function = getattr(importlib.import_module(f"launcher.host.agent.calls.{module}"), name)
        kinds = function.__annotations__
        arguments = {key: decoder(kinds[key])(data, request.blob) for key, data in request.head["args"].items()}
        if "emit" in kinds:
            arguments["emit"] = self._emit
        return function(self._session, **arguments)

    def _emit(self, item: object) -> None:
        self._send(pack({"item": item}))

    def _send(self, frame: bytes) -> None:
        data = memoryview(frame)
        with self._writing:
            try:
                while data:
                    data = data[os.write(self._output, data) :]
            except OSError:
                self._session.closing.set()


def _explain(error: OSError, state: str) -> Finding:
    import errno

    place = f": {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC)):
        return Finding(f"the disk is full{place}", "free some space there")
    is_state = str(error.filename).startswith(state)
    move = MOVE_STATE if is_state else "set `workdir` to a folder of your own"
    return Finding(
        f"{error.strerror or error}{place}", f"mend that on the host, or {move}" if place else "mend that on the host"
    )


def main(library: str, state: str) -> None:
    try:
        system = systems.current()
        agent = Agent(system, library, state)
        agent.greet()
        forks = system.family == "linux" and agent.may_launch()
        for module in SHARED_WITH_SUPERVISOR if forks else ():
            importlib.import_module(module)
        gc.freeze()  # or each collection would copy the pages that a forked supervisor shares with us
        gc.enable()
        with system.prepare_to_detach() if forks else contextlib.nullcontext():
            agent.serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    # Always 0: any other code tells the bootstrap to try the next Python.
    os._exit(0)
