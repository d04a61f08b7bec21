"""Brings the questions of every ssh that we start, those of jump hosts included, to one place.

They arrive on a socket in a folder that only the user can enter. No secret touches a file, argv or the environment.
"""

import contextlib
import itertools
import json
import os
import shlex
import shutil
import socket
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from launcher.remote.ssh.answers import Answers, Login
from launcher.remote.ssh.target import Target

MAX_SOCKET_PATH = 100


class Askpass:
    def __init__(self, answers: Answers) -> None:
        self.answers = answers
        self._logins: dict[str, Login] = {}
        self._serial = itertools.count()
        self._closed = False
        self._folder = _private_folder()
        self._remove = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._address = str(self._folder / "socket")
        client = [sys.executable, "-I", "-S", str(Path(__file__).with_name("askpass_client.py")), self._address]
        self._program = self._folder / "askpass"
        self._program.write_text(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
        self._program.chmod(0o700)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._address)
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, name="askpass", daemon=True).start()

    @contextlib.contextmanager
    def serving(self, target: Target) -> Iterator[tuple[Login, dict[str, str]]]:
        """Yields a login, and the variables for its ssh."""
        key = str(next(self._serial))
        variables = {
            "DDPCTL_LOGIN": key,
            "SSH_ASKPASS": str(self._program),
            "SSH_ASKPASS_REQUIRE": "force",
            "DISPLAY": os.environ.get("DISPLAY") or "none",  # before OpenSSH 8.4, this is the only switch
        }
        with self.answers.login(target) as login:
            self._logins[key] = login
            try:
                yield login, variables
            finally:
                del self._logins[key]

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as knock:
            knock.connect(self._address)  # closing a listener does not wake its accept on every system
        self._remove()

    def _accept(self) -> None:
        with self._listener:
            while not self._closed:
                try:
                    link, _ = self._listener.accept()
                except OSError:
                    return
                threading.Thread(target=self._reply, args=(link,), daemon=True).start()

    def _reply(self, link: socket.socket) -> None:
        with link, link.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
            key, question, style = json.loads(lines.readline())
            login = self._logins.get(key)
            link.sendall(json.dumps(login and self.answers.answer(login, question, style)).encode() + b"\n")


def _private_folder() -> Path:
    parent = tempfile.gettempdir()
    noexec = os.statvfs(parent).f_flag & getattr(os, "ST_NOEXEC", 0)
    if noexec or len(os.fsencode(parent)) > MAX_SOCKET_PATH - len("/.ddpctl-12345678/socket"):
        parent = os.path.expanduser("~")
    return Path(tempfile.mkdtemp(prefix=".ddpctl-", dir=parent))
