#!/bin/sh
# Wine, and the Windows builds of Python and PowerShell 7, for the tests of the Windows code.
set -eu

tools=${DDPCTL_TOOLS:-/opt/ddpctl-tools}/windows

# lsof and procps stand in for macOS's own lsof and ps.
if ! command -v wine >/dev/null || ! command -v lsof >/dev/null || ! command -v ps >/dev/null; then
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends wine wine64 lsof procps
fi

if [ ! -f "$tools/python/python.exe" ]; then
    micromamba create -y -q -p "$tools/python" --platform win-64 -c conda-forge python=3.11
fi

if [ ! -f "$tools/pwsh/powershell/powershell.exe" ]; then
    micromamba create -y -q -p "$tools/pwsh" --platform win-64 -c conda-forge powershell=7.5
    # It stands in for Windows PowerShell 5.1, which comes only with Windows.
    cp "$tools/pwsh/powershell/pwsh.exe" "$tools/pwsh/powershell/powershell.exe"
fi

if [ ! -f "$tools/prefix/ready" ]; then
    export WINEPREFIX="$tools/prefix" WINEDEBUG=-all
    # A randomised heap can land where Wine needs a fixed address (tests/support/wine.py).
    fixed="setarch --addr-no-randomize"
    $fixed true 2>/dev/null || fixed=
    $fixed wine winecfg -v win10 </dev/null >/dev/null 2>&1
    wineserver -w
    touch "$tools/prefix/ready"
fi
