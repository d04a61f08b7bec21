#!/bin/sh
# For tests/traps and the tests of environments: a clock that can be set wrong, and Debian's own Python with its pip.
set -eu

DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends libfaketime python3-pip python3-venv
