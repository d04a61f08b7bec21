#!/usr/bin/env bash
# Installs what the tests need, and runs them. Arguments go to pytest.
# As root on Debian or Ubuntu that includes the system packages; elsewhere, tests that lack one are skipped.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    packages=(
        openssh-server openssh-client iproute2 nftables wireguard-go wireguard-tools etcd-server
        zsh fish tcsh git gcc libc6-dev python3-pip python3-venv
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
unset PYTHONDONTWRITEBYTECODE  # the tests start ddpctl a thousand times
[ $# -gt 0 ] || set -- -n 3 --dist loadfile
exec "${DDPCTL_VENV:-.venv}/bin/python" -m pytest "$@"
