#!/bin/sh
# The oldest Python that hosts may have, and the newest that there is.
set -eu

for version in 3.9 3.15; do
    folder=${DDPCTL_TOOLS:-/opt/ddpctl-tools}/pythons/$version
    [ -x "$folder/bin/python3" ] || micromamba create -y -q -p "$folder" -c conda-forge "python=$version"
done
