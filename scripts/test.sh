#!/usr/bin/env bash
# Installs what the tests need, and runs them. Arguments go to pytest.
# As root on Debian or Ubuntu that includes the system packages; elsewhere, tests that lack one are skipped.
# With --quick first, it runs only the tests that need no root and no download, in about a minute.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${DDPCTL_VENV:-.venv}
unset PYTHONDONTWRITEBYTECODE  # the tests start ddpctl a thousand times

if [ "${1:-}" = --quick ]; then
    [ -x "$venv/bin/pytest" ] || ./launch.sh --install-dev
    [ $# -gt 1 ] || set -- --quick -n 3 --dist loadfile
    exec "$venv/bin/python" -m pytest -rfE "$@"
fi

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    packages=(
        openssh-server openssh-client iproute2 nftables wireguard-go wireguard-tools etcd-server
        zsh fish tcsh git gcc libc6-dev python3-pip python3-venv bubblewrap
    )
    if ! dpkg -s "${packages[@]}" >/dev/null 2>&1 || [ -n "${CI:-}" ]; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
    fi
    for setup in .ci/setup.d/*.sh; do
        bash "$setup"
    done
fi

./launch.sh --install-dev
[ $# -gt 0 ] || set -- -n 3 --dist loadfile
exec "$venv/bin/python" -m pytest "$@"
