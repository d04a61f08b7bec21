"""Lab hosts with stand-in GPUs, and a second user."""

import json
import os
import shutil

from tests.support.needs import need_program
from tests.support.setups import PLAIN_PYTHON, at_login

OTHER_USER, OTHER_ID = "ann", 4200
# A process uses GPU N while /tmp/gpus/N.PID exists and it lives. /tmp/gpus/load.N is the GPU's free MiB and its load.
NVIDIA_SMI = """#!/bin/sh
cd /tmp/gpus
case $1 in
--query-gpu=index,uuid) for n in 0 1; do echo "$n, GPU-$n"; done;;
--query-gpu=*) for n in 0 1; do
    load="81000, 0"; [ -s load.$n ] && read load < load.$n
    echo "$n, GPU-$n, 81559, $load, NVIDIA H100"; done;;
*) for file in [01].*; do [ -d "/proc/${file#*.}" ] && echo "${file#*.}, GPU-${file%.*}, 4000"; done;;
esac
exit 0
"""


def add_gpus(cluster):
    """Give each host two GPUs, and a second user who logs in with the same key."""
    lab = cluster.lab
    for number, host in enumerate(cluster.hosts, 1):
        setup = "mkdir -m 1777 /tmp/gpus; cat > /tmp/gpus/nvidia-smi; chmod 755 /tmp/gpus/nvidia-smi"
        cluster.on(host, setup, input=NVIDIA_SMI)
        at_login(cluster, host, "PATH=/tmp/gpus:$PATH")
        home, etc = lab.home(number).with_name(OTHER_USER), lab.state / str(number) / "etc"
        shutil.copytree(lab.home(number), home)
        for path in (home, *home.rglob("*")):
            os.chown(path, OTHER_ID, OTHER_ID)
        with open(etc / "passwd", "a") as passwd, open(etc / "shadow", "a") as shadow:
            passwd.write(f"{OTHER_USER}:x:{OTHER_ID}:{OTHER_ID}::/home/{OTHER_USER}:/bin/bash\n")
            shadow.write(f"{OTHER_USER}:*:20000::::::\n")
    return cluster


def hosts_file(cluster, user=None, defaults=""):
    tables = (f"[hosts.{host}]\nssh = {json.dumps(f'{user}@{host}' if user else host)}\n" for host in cluster.hosts)
    return f'{"".join(tables)}[defaults]\npython = "{need_program(PLAIN_PYTHON)}"\n{defaults}\n'
