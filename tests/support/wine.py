"""A Windows machine, as near as Wine comes: its own C: drive, registry and process table."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.support import processes
from tests.support.cluster import Cluster, run
from tests.support.leaks import OWNER_VARIABLE
from tests.support.needs import TOOLS, need, need_full_suite, need_program
from tests.support.sshd import Client, Sshd

WINDOWS = TOOLS / "windows"
PYTHON = WINDOWS / "python/python.exe"
TORCH_PYTHON = WINDOWS / "torch/Scripts/python.exe"  # a venv with PyPI's Windows torch and NumPy
CPP_RUNTIME = "msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1,concrt140"
POWERSHELL = WINDOWS / "pwsh/powershell"


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def _at_fixed_addresses():
    """What to put before `wine` so that Linux does not randomise its memory, or nothing where that is forbidden.

    Debian's Wine has no preloader to reserve the addresses that Windows fixes. A heap that lands on one of them keeps
    the process from starting.
    """
    prefix = [need_program("setarch"), "--addr-no-randomize"]
    return prefix if run([*prefix, "true"]).returncode == 0 else []


class Wine:
    def __init__(self, folder):
        need_full_suite("Wine")
        self._wine, self._server = [*_at_fixed_addresses(), need_program("wine")], need_program("wineserver")
        template = WINDOWS / "prefix"
        need((template / "ready").exists(), "Wine with a Windows Python (.ci/setup.d/windows.sh)")
        self._folder, self.drive = folder, folder / "prefix/drive_c"
        shutil.copytree(template, folder / "prefix", symlinks=True, ignore=shutil.ignore_patterns("windows"))
        (self.drive / "windows").symlink_to(template / "drive_c/windows")
        self.variables = {
            "WINEPREFIX": str(folder / "prefix"),
            "WINEDEBUG": "-all",
            "WINEPATH": ";".join(map(windows_path, (POWERSHELL, PYTHON.parent))),
            "KMP_AFFINITY": "disabled",  # torch's OpenMP asks for a processor layout that Wine does not give
            # With Wine's own C++ runtime, Gloo's thread hangs in a collective. Python's folder has Microsoft's.
            "WINEDLLOVERRIDES": f"{CPP_RUNTIME}=n,b",
            "LANG": "C.UTF-8",
            "PATH": "/usr/bin:/bin",
            "POWERSHELL_TELEMETRY_OPTOUT": "1",
            "POWERSHELL_UPDATECHECK": "Off",
        }
        # Wine's services would otherwise start with a test's first program, and keep its pipes open.
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        for argv in ([self._server, "--persistent"], [*self._wine, "cmd", "/c", "exit"]):
            subprocess.run(argv, env=self.variables, check=True, **quiet)
        home = self.python("-c", "import os; print(os.getlogin())", check=True).stdout.strip()
        self.home = self.drive / "users" / home

    def argv(self, *args, torch=False):
        """The command that runs Windows Python, with or without torch. It needs `variables` as its environment."""
        if torch:
            need((WINDOWS / "torch/ready").exists(), "torch for Windows (.ci/setup.d/windows.sh)")
        return [*self._wine, str(TORCH_PYTHON if torch else PYTHON), *map(str, args)]

    def python(self, *args, torch=False, env=None, **options):
        """Run Windows Python to its end."""
        argv = self.argv(*args, torch=torch)
        return run(argv, env={**self.variables, **(env or {})}, encoding="utf-8", errors="replace", **options)

    def session(self, shell="cmd", breakaway=True):
        """The argv that runs $SSH_ORIGINAL_COMMAND as Windows' sshd would."""
        session = windows_path(Path(__file__).with_name("wine_session.py"))
        return [*self._wine, str(PYTHON), "-I", session, shell, "open" if breakaway else "closed"]

    def sshd(self, name, authorized, **options):
        """A real sshd whose logins land on this machine."""
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        # Windows' own processes come and go as they please, so `running` checks for leaks instead.
        enter = shlex.join(["env", "-u", OWNER_VARIABLE, *variables, *self.session(**options)])
        return Sshd(self._folder / name, authorized, f"ForceCommand exec {enter}")

    def running(self):
        """The Pythons on this machine."""
        mine = f"WINEPREFIX={self.variables['WINEPREFIX']}"
        return [found for found in processes.every() if "python.exe" in found.command and found.has_variable(mine)]

    def stop(self):
        for option in ("--kill", "--wait"):
            subprocess.run([self._server, option], env={**os.environ, **self.variables}, check=False)


class WindowsHost(Cluster):
    def __init__(self, folder, wine):
        super().__init__(folder, 0)
        self._client = Client(folder / "controller")
        self.sshd = wine.sshd("box", self._client.public_key)
        self._client.add("box", self.sshd)

    def command(self, *argv):
        return ["env", *map("=".join, self._client.variables.items()), *map(str, argv)]
