"""The bootstrap for Windows: `COMMAND` stands for `sh`, and `script` for its script. The markers are the same.

The command holds only letters, digits and base64, so cmd.exe, PowerShell and Git's bash all read it alike. The script
comes on stdin, which keeps the command fixed and far below the 8191 characters that cmd.exe allows.
"""

import base64
import subprocess

from launcher.remote.bootstrap import LOADER, MARKER, PYTHON_FLAGS

# Nothing follows the line until the loader's marker, so the reader's buffer cannot swallow what is meant for Python.
_READER = (
    "& ([ScriptBlock]::Create([Text.Encoding]::UTF8.GetString([Convert]::FromBase64String([Console]::ReadLine()))))"
)

ARGV = (
    *("powershell", "-NoLogo", "-NoProfile", "-NonInteractive"),
    *("-EncodedCommand", base64.b64encode(_READER.encode("utf-16-le")).decode()),
)
COMMAND = " ".join(ARGV)

_VERSION_CHECK = "import sys; sys.exit(sys.version_info < (3, 9))"

# For Windows PowerShell 5.1 and PowerShell 7. Python is started through .NET, so that it inherits the channel itself:
# PowerShell's own pipeline would decode it as text, and 5.1 would also drop the quotes in its arguments.
_SCRIPT = r"""
$ErrorActionPreference = 'SilentlyContinue'
$ProgressPreference = 'SilentlyContinue'
$profileFolder = if ($env:USERPROFILE) { $env:USERPROFILE } else { $HOME }

function Invoke-Python($path, $arguments, $quietly) {
    $start = [Diagnostics.ProcessStartInfo]::new($path, $arguments)
    $start.UseShellExecute = $false
    $start.RedirectStandardInput = $start.RedirectStandardOutput = $start.RedirectStandardError = $quietly
    $python = [Diagnostics.Process]::Start($start)
    if ($quietly) {
        $python.StandardInput.Close()
        if (-not $python.WaitForExit(20000)) { $python.Kill(); return 1 }
    }
    $python.WaitForExit()
    $python.ExitCode
}

function Use-Python($path) {
    if (-not [IO.File]::Exists($path)) { return }
    # The first is the Store's stub. A batch file would hand the loader to cmd.exe.
    if ($path -match '[\\/]WindowsApps[\\/]python3?\.exe$|\.(bat|cmd)$') { return }
    try { if ((Invoke-Python $path $check $true) -ne 0) { return } } catch { return }
    $null = Invoke-Python $path $load $false
    exit 0
}

function Use-Named($name) {
    foreach ($folder in "$env:PATH".Split([IO.Path]::PathSeparator)) {
        if ($folder) { Use-Python ($folder.Trim('"') + '/' + $name) }
    }
}

function Use-Below($parent, $pattern, $rest) {
    if (-not [IO.Directory]::Exists($parent)) { return }
    foreach ($folder in [IO.Directory]::GetDirectories($parent, $pattern)) { Use-Python "$folder/$rest" }
}

if ($given -match '^~[\\/]') { $given = $profileFolder + $given.Substring(1) }
if ($given -match '[\\/]') { Use-Python $given; Use-Python "$given.exe" }
elseif ($given) { Use-Named $given; Use-Named "$given.exe" }
Use-Named python.exe
Use-Named python3.exe
Use-Named py.exe
foreach ($hive in 'HKCU:', 'HKLM:') {
    foreach ($key in Get-Item "$hive\Software\Python\*\*\InstallPath") { Use-Python "$($key.GetValue(''))/python.exe" }
}
Use-Below "$env:LOCALAPPDATA/Programs/Python" 'Python3*' python.exe
Use-Below $env:ProgramFiles 'Python3*' python.exe
foreach ($parent in $profileFolder, $env:LOCALAPPDATA, $env:ProgramData) {
    Use-Below $parent '*conda*' python.exe
    Use-Below $parent '*forge*' python.exe
}
Use-Below $profileFolder '*venv' Scripts/python.exe
Use-Below "$env:APPDATA/uv/python" '*' python.exe
Use-Below "$profileFolder/.pyenv/pyenv-win/versions" '3*' python.exe
Use-Below "$env:LOCALAPPDATA/Microsoft/WindowsApps" 'PythonSoftwareFoundation.*' python.exe
[Console]::Out.Write("`n${marker}nopython`n")
exit 0
"""


def script(digest: str, python: str | None) -> bytes:
    """Makes the script for PowerShell. `python` is the user's text, so every value travels as base64, never as code."""
    values = {
        "given": python or "",
        "marker": MARKER.decode(),
        "check": subprocess.list2cmdline([*PYTHON_FLAGS, "-c", _VERSION_CHECK]),
        "load": subprocess.list2cmdline([*PYTHON_FLAGS, "-c", LOADER, digest]),
    }
    assignments = "".join(
        f"${name} = [Text.Encoding]::UTF8.GetString([Convert]::FromBase64String('{_base64(value)}'))\n"
        for name, value in values.items()
    )
    return _base64(assignments + _SCRIPT).encode() + b"\n"


def _base64(text: str) -> str:
    return base64.b64encode(text.encode("utf-8", "replace")).decode()
