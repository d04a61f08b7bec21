#!/bin/sh
# The oldest and the newest torch that the bridge accepts. They take 7 GB, and only tests marked `long` use them.
set -eu

[ -n "${DDPCTL_LONG:-}" ] || exit 0
torches=${DDPCTL_TOOLS:-/opt/ddpctl-tools}/torches

if [ ! -x "$torches/2.7/bin/python3.11" ]; then
    micromamba create -y -q -p "$torches/2.7" -c conda-forge python=3.11 "pytorch=2.7.1=cpu_generic*"
fi

if [ ! -f "$torches/2.14/ready" ]; then
    python3.11 -m venv "$torches/2.14"
    "$torches/2.14/bin/pip" install -q --no-compile torch==2.14.1 numpy
    touch "$torches/2.14/ready"
fi
