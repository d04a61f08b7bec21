"""Starts detached programs by forking, which saves each the start of an interpreter and most of its imports.

A process with threads cannot fork safely. So the agent forks this server first, while it has no thread, lock or
socket, and the server forks the programs.
"""

from __future__ import annotations

import importlib
import marshal
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from launcher.host.system.linux import procfs

_STARTED = b"."


class ForkServer:
    """Must be made before the process starts a thread. It ends with `close`, or when its parent does."""

    def __init__(self) -> None:
        requests, self._requests = os.pipe()
        self._replies, replies = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _serve(requests, replies)
            finally:
                os._exit(0)
        os.close(requests)
        os.close(replies)

    def start(self, module: str, argument: str, message: bytes, log_path: str) -> bool:
        """Does what `System.detach` describes. Returns False, with nothing started, if the server cannot."""
        request = memoryview(marshal.dumps((module, argument, message, log_path)))
        try:
            while request:
                request = request[os.write(self._requests, request) :]
        except BrokenPipeError:
            return False
        return os.read(self._replies, 1) == _STARTED

    def close(self) -> None:
        os.close(self._requests)
        os.close(self._replies)
        with suppress(ChildProcessError):
            os.waitpid(self._pid, 0)  # in a container, nothing else may collect it


def _serve(requests: int, replies: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(nothing, standard)
    _close_all_but(requests, replies)
    _set_title("ddpctl fork server")  # where a sandbox forbids this, the server ends and new interpreters are used
    with open(requests, "rb", closefd=False) as reader:
        while reader.peek(1):
            module, argument, message, log_path = marshal.load(reader)
            middle = os.fork()
            if middle == 0:
                _detach(module, argument, message, log_path)
            if os.waitpid(middle, 0)[1] != 0:
                return
            os.write(replies, _STARTED)


def _detach(module: str, argument: str, message: bytes, log_path: str) -> NoReturn:
    """Forks the program and exits, so that ending the agent's process tree does not reach the program."""
    code = 1
    try:
        os.setsid()
        log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        stdin, feed = os.pipe()
        if os.fork() == 0:
            for source, standard in ((stdin, 0), (log, 1), (log, 2)):
                os.dup2(source, standard)
            _run(module, argument)
        code = 0
        os.close(stdin)
        with open(feed, "wb") as file:
            file.write(message)
    finally:
        os._exit(code)


def _run(module: str, argument: str) -> None:
    code = 1
    try:
        _close_all_but()
        _set_title(f"{sys.executable} {module} {argument}")
        for number in (signal.SIGINT, signal.SIGQUIT):  # as a shell's `&` does
            signal.signal(number, signal.SIG_IGN)
        sys.argv = [module, argument]
        importlib.import_module(module).main()
        code = 0
    except SystemExit as error:
        print(error, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stdout.flush()
        os._exit(code)


def _close_all_but(*kept: int) -> None:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in kept:
            with suppress(OSError):  # the listing's own
                os.close(descriptor)


def _set_title(title: str) -> None:
    """Overwrites the command line that `ps` shows. The loader's source was there, so there is room."""
    start, end = map(int, procfs.read("/proc/self/stat").rpartition(b")")[2].split()[45:47])
    if start == end:
        raise OSError("the kernel does not say where the command line is")
    memory = os.open("/proc/self/mem", os.O_WRONLY)
    try:
        os.pwrite(memory, os.fsencode(title)[: end - start - 1].ljust(end - start, b"\0"), start)
    finally:
        os.close(memory)
