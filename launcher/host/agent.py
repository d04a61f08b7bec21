"""The controller's hands on a host. It answers calls on stdin and stdout, and ends when the controller goes."""

from __future__ import annotations

import contextlib
import importlib
import os
import queue
import sys
import threading
import time
from typing import Any

from launcher.contract.errors import DdpctlError, Finding
from launcher.contract.framing import Frame, FrameReader
from launcher.contract.records import to_data
from launcher.host import system as systems
from launcher.host.session import Reply, Session

BEAT = 1.0
# A controller that is cut off closes nothing, and must not hold its claim on a job for ever.
LEASE = 30.0


class Agent:
    def __init__(self, library: str, state: str) -> None:
        # Take the channel off descriptors 0 and 1, where a child or a stray print could reach it.
        self._input, self._output = os.dup(0), os.dup(1)
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)
        self._session = Session(systems.current(), library, state, self._emit)
        self._requests: queue.Queue[Frame | None] = queue.Queue(maxsize=4)
        self._writing = threading.Lock()
        self._waiting_since: float | None = None

    def serve(self) -> None:
        closing = self._session.closing
        self._send(Frame({"result": to_data(self._session.identity())}))
        worker = threading.Thread(target=self._work, daemon=True)
        worker.start()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()
        while not closing.wait(BEAT):
            since = self._waiting_since
            if since and time.monotonic() - since > LEASE:
                closing.set()
        with contextlib.suppress(queue.Full):
            self._requests.put_nowait(None)
        worker.join(5)
        self._session.cleanup.close()

    def _listen(self) -> None:
        try:
            frames = FrameReader(self._read)
            while frame := frames.next():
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
            self._send(Frame({}))

    def _work(self) -> None:
        while (request := self._requests.get()) and not self._session.closing.is_set():
            self._send(self._answer(request))

    def _answer(self, request: Frame) -> Frame:
        name = request.head["call"]
        try:
            module, _, function = name.partition(".")
            call = getattr(importlib.import_module(f"launcher.host.calls.{module}"), function)
            self._session.blob = request.blob
            result = call(self._session, **request.head["args"])
            reply = result if isinstance(result, Reply) else Reply(result, b"")
            return Frame({"result": to_data(reply.data)}, reply.blob)
        except DdpctlError as error:
            return Frame({"findings": to_data(error.findings)})
        except OSError as error:
            return Frame({"findings": [to_data(_explain(error))]})
        except Exception as error:
            import traceback

            finding = Finding(f"ddpctl's agent failed in {name}: {error!r}", "report this, with --verbose's output")
            return Frame({"findings": [to_data(finding)], "traceback": traceback.format_exc()})

    def _emit(self, data: Any, blob: bytes) -> None:
        self._send(Frame({"item": to_data(data)}, blob))

    def _send(self, frame: Frame) -> None:
        data = memoryview(frame.encode())
        with self._writing:
            try:
                while data:
                    data = data[os.write(self._output, data) :]
            except OSError:
                self._session.closing.set()


def _explain(error: OSError) -> Finding:
    import errno

    place = f": {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC)):
        return Finding(f"the disk is full{place}", "free some space there")
    return Finding(
        f"{error.strerror or error}{place}", "mend that on the host, or set `workdir` to a folder of your own"
    )


def main(library: str, state: str) -> None:
    try:
        Agent(library, state).serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    # Always 0: any other code tells the bootstrap to try the next Python.
    os._exit(0)
