#!/bin/sh
# Wine, a Windows Python and PowerShell 7, for the tests of the Windows code.
set -eu

tools=/opt/ddpctl-tools/windows

if ! command -v wine >/dev/null; then
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y -qq --no-install-recommends wine wine64
fi
if [ ! -f "$tools/python/python.exe" ]; then
    micromamba create -y -q -p "$tools/python" --platform win-64 -c conda-forge python=3.11
fi
if [ ! -x "$tools/powershell/bin/pwsh" ]; then
    micromamba create -y -q -p "$tools/powershell" -c conda-forge powershell
fi
