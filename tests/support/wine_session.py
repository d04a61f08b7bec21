"""Runs a command as Windows' sshd does. This file itself runs on Windows Python: `wine_session.py SHELL JOB`.

The shell gets pipes, a hidden console and a job object that ends all of its members when the session ends.
"""

import os
import subprocess
import sys
import threading

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))

from launcher.host.system.windows import processes as windows_processes

BREAKAWAY_OK = 0x800
SUSPENDED, NO_WINDOW = 0x4, 0x08000000


def relay(source, target):
    try:
        while data := source.read(1 << 16):
            while data:
                data = data[target.write(data) :]
    except OSError:
        pass
    target.close()


def main(shell, job_kind):
    command = os.environ.pop("SSH_ORIGINAL_COMMAND")
    line = {"cmd": f'cmd.exe /c "{command}"', "powershell": ["pwsh.exe", "-c", command]}[shell]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    child = subprocess.Popen(line, bufsize=0, cwd=os.path.expanduser("~"), creationflags=SUSPENDED | NO_WINDOW, **pipes)
    job = windows_processes.Job(windows_processes.KILL_ON_JOB_CLOSE | (BREAKAWAY_OK if job_kind == "open" else 0))
    job.add(child.pid)
    windows_processes.resume(child.pid)
    ends = [
        (os.fdopen(0, "rb", 0), child.stdin),
        (child.stdout, os.fdopen(1, "wb", 0)),
        (child.stderr, os.fdopen(2, "wb", 0)),
    ]
    relays = [threading.Thread(target=relay, args=pair, daemon=True) for pair in ends]
    for thread in relays:
        thread.start()
    code = child.wait()
    job.close()
    for thread in relays[1:]:
        thread.join(10)
    os._exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
