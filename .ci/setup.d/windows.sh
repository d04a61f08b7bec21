#!/bin/sh
# Wine, and the Windows builds of Python, PowerShell 7 and torch, for the tests of the Windows code.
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

# Rust extensions, such as safetensors, get random bytes from a library that Wine 8 lacks. This one forwards the call.
if [ ! -f "$tools/python/bcryptprimitives.dll" ]; then
    command -v ld >/dev/null || DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends binutils
    printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$tools/random.def"
    ld -m i386pep --shared -e 0 -o "$tools/python/bcryptprimitives.dll" "$tools/random.def"
fi

export WINEPREFIX="$tools/prefix" WINEDEBUG=-all
# A randomised heap can land where Wine needs a fixed address (tests/support/wine.py).
fixed="setarch --addr-no-randomize"
$fixed true 2>/dev/null || fixed=

if [ ! -f "$tools/prefix/ready" ]; then
    $fixed wine winecfg -v win10 </dev/null >/dev/null 2>&1
    wineserver -w
    touch "$tools/prefix/ready"
fi

# A venv of its own, because other tests need a Python without torch. pip cannot resolve for another system, but uv can.
# NumPy 2 calls functions that Wine 8 lacks.
packages="torch==2.13.0 numpy==1.26.4 transformers==5.27.1 accelerate pyzmq starlette uvicorn pydantic prometheus-client llguidance"
if [ ! -f "$tools/torch/Scripts/python.exe" ]; then
    (cd "$tools" && $fixed wine python/python.exe -m venv --without-pip torch </dev/null 2>&1 | cat)
    wineserver -w
fi
if [ "$(cat "$tools/torch/ready" 2>/dev/null)" != "$packages" ]; then
    [ -x "$tools/uv/bin/uv" ] || micromamba create -y -q -p "$tools/uv" -c conda-forge uv
    # shellcheck disable=SC2086
    "$tools/uv/bin/uv" pip install --quiet --no-cache --python-platform windows --python-version 3.11 \
        --target "$tools/torch/Lib/site-packages" $packages
    echo "$packages" >"$tools/torch/ready"
fi
