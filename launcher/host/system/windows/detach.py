"""Starting a process outside the job object that Windows' sshd, or a terminal, ends when its session closes.

Where that job forbids breaking away, the WMI service runs this file, which fetches the order from a named pipe and
starts the process. It then runs by itself, so it imports nothing of ours.
"""

from __future__ import annotations

import base64
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Callable

NEW_PROCESS_GROUP, BREAKAWAY_FROM_JOB = 0x200, 0x01000000
NO_WINDOW = 0x08000000  # a hidden console, which ranks share so that Ctrl-Break can reach them
TIMEOUT = 60.0

WMI_SCRIPT = f"""
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
try {{
    $how = @{{ CreateFlags = [uint32]{BREAKAWAY_FROM_JOB}; ShowWindow = [uint16]0 }}
    $startup = New-CimInstance -ClassName Win32_ProcessStartup -ClientOnly -Property $how
    $what = @{{ CommandLine = $env:DDPCTL_COMMAND_LINE; ProcessStartupInformation = $startup }}
    $code = (Invoke-CimMethod -ClassName Win32_Process -MethodName Create -Arguments $what).ReturnValue
    if ($code -eq 0) {{ 'started' }} else {{ "Win32_Process.Create returned $code" }}
}} catch {{ $_.Exception.Message }}
"""


def start(
    argv: Sequence[str], message: bytes, log_path: str, flags: int, cwd: str, env: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    with open(log_path, "ab") as log:
        flags |= NEW_PROCESS_GROUP | NO_WINDOW
        child = subprocess.Popen(
            argv, cwd=cwd, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, creationflags=flags
        )
    assert child.stdin
    with suppress(OSError), child.stdin:  # if it has died already, its log says why
        child.stdin.write(message)
    return child


def ask_wmi(argv: Sequence[str]) -> None:
    script = base64.b64encode(WMI_SCRIPT.encode("utf-16-le")).decode()
    powershell = os.path.expandvars(r"%SystemRoot%\System32\WindowsPowerShell\v1.0\powershell.exe")
    answer = subprocess.run(
        [powershell, "-NoProfile", "-NonInteractive", "-EncodedCommand", script],
        env={**os.environ, "DDPCTL_COMMAND_LINE": subprocess.list2cmdline(argv)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=TIMEOUT,
        creationflags=NO_WINDOW,
    ).stdout.strip()
    if answer != b"started":
        raise OSError(answer.decode(errors="replace") or "PowerShell gave no answer")


def start_through(service: Callable[[Sequence[str]], None], argv: Sequence[str], message: bytes, log_path: str) -> None:
    """Starts a command outside our job through `service`, which passes on neither our handles nor our environment."""
    from multiprocessing.connection import Listener

    def hand_over() -> None:
        with suppress(OSError, EOFError), listener.accept() as pipe:
            pipe.recv_bytes()  # any user may read a named pipe, but only we and administrators may write to it
            pipe.send_bytes(json.dumps([list(argv), log_path, os.getcwd(), dict(os.environ)]).encode())
            pipe.send_bytes(message)
            answers.append(pipe.recv_bytes())

    answers: list[bytes] = []
    with Listener(rf"\\.\pipe\ddpctl-{os.urandom(16).hex()}") as listener:
        service([sys.executable, "-I", "-S", os.path.abspath(__file__), str(listener.address)])
        courier = threading.Thread(target=hand_over, daemon=True)
        courier.start()
        courier.join(TIMEOUT)
    if answers != [b"started"]:
        raise OSError(answers[0].decode() if answers else "the process that it started never answered")


def _take_order(address: str) -> None:
    from multiprocessing.connection import Client

    with Client(address) as pipe:
        pipe.send_bytes(b"ready")
        argv, log_path, cwd, env = json.loads(pipe.recv_bytes())
        try:
            start(argv, pipe.recv_bytes(), log_path, 0, cwd, env)
        except OSError as error:
            pipe.send_bytes(str(error).encode(errors="replace"))
        else:
            pipe.send_bytes(b"started")


if __name__ == "__main__":
    _take_order(sys.argv[1])
