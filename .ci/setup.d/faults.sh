#!/bin/sh
# libfaketime gives a test host a wrong clock.
set -eu

dpkg -s libfaketime >/dev/null 2>&1 || apt-get install -y -q --no-install-recommends libfaketime
