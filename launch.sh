#!/usr/bin/env bash
# ddpctl from a clone: makes its own environment the first time, then is `ddpctl VERB ...`.
# It must run under macOS's bash 3.2, and without GNU tools.
set -eu

self=$0
while [ -L "$self" ]; do
    target=$(readlink "$self")
    case $target in /*) self=$target ;; *) self=$(dirname "$self")/$target ;; esac
done
root=$(CDPATH='' cd "$(dirname "$self")" && pwd)
venv=${DDPCTL_VENV:-$root/.venv}

say() { printf '%s\n' "$*" >&2; }

# Prints the first Python from 3.11 to 3.$1.
find_python() {
    fits="import sys, ensurepip; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, $1))"
    for python in python3 python3.13 python3.12 python3.11 python3.14 \
        /opt/homebrew/bin/python3 /usr/local/bin/python3 "$HOME"/.local/bin/python3*; do
        # Debian's Python cannot make a venv without the package python3-venv.
        if "$python" -c "$fits" >/dev/null 2>&1; then
            command -v "$python"
            return
        fi
    done
    return 1
}

find_uv() {
    for uv in uv "$HOME/.local/bin/uv" "$HOME/.cargo/bin/uv" /opt/homebrew/bin/uv; do
        command -v "$uv" 2>/dev/null && return
    done
    return 1
}

# The torch of `demo` has no wheels for a Python after 3.14, so such a one is the last resort.
make_venv() {
    if python=$(find_python 14); then
        "$python" -m venv "$venv"
    elif uv=$(find_uv) && "$uv" venv --quiet --allow-existing --python '>=3.11,<3.15' "$venv"; then
        return
    elif python=$(find_python 99); then
        "$python" -m venv "$venv"
    elif uv=$(find_uv); then
        "$uv" venv --quiet --allow-existing --python '>=3.11' "$venv"
    else
        say "error: ddpctl needs Python 3.11 or later (with its venv module), or uv"
        say "  fix: brew install python (macOS), sudo apt install python3-venv (Debian, Ubuntu),"
        say "       or get uv from https://docs.astral.sh/uv/"
        exit 2
    fi
}

install() {
    if [ -x "$venv/bin/pip" ]; then
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$1"
    else
        "$(find_uv)" pip install --quiet --python "$venv/bin/python" --editable "$1"
    fi
}

# An install counts only once it has finished, and only for this pyproject.toml in this place.
ensure() {
    stamp=$venv/ddpctl-$1.stamp
    wanted="$(cksum <"$root/pyproject.toml") $root"
    if [ -x "$venv/bin/python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then
        return
    fi
    say "installing $3 into $venv"
    "$venv/bin/python" -c '' 2>/dev/null || make_venv >&2
    if ! install "$2" >&2; then
        say "error: the install failed; the installer's own words are above"
        exit 1
    fi
    printf '%s' "$wanted" | tee "$venv/ddpctl-base.stamp" >"$stamp"
}

case ${1:-} in
    demo) ensure torch "${root}[torch]" "ddpctl and torch" ;;
    # Not a verb of ddpctl: scripts/test.sh asks for it.
    --install-dev) ensure dev "${root}[dev]" "ddpctl and its test tools" && exit ;;
    *) ensure base "$root" ddpctl ;;
esac
exec "$venv/bin/ddpctl" "$@"
