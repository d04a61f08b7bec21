"""Unmodified mlx.distributed programs on the ring backend."""

import json
import re

from tests.support.lab import CHECKOUT
from tests.support.needs import need_module
from tests.support.torchrun import project, said

need_module("mlx")
EXAMPLE = CHECKOUT / "scripts/mlx"
GATHER = """
    import os
    import mlx.core as mx
    group = mx.distributed.init()
    print(mx.distributed.all_gather(mx.array([group.rank()])).tolist(), os.environ.get("FLAVOUR"))
"""


def test_a_ring_forms_with_several_ranks_on_a_host(cluster):
    folder = project(cluster, {"node2": "procs = 2", "node1": "", "node3": "procs = 2"}, GATHER)
    result = cluster.ddpctl("run", cwd=folder, check=True)

    places = [("node1", 2), ("node2", 0), ("node2", 1), ("node3", 3), ("node3", 4)]
    assert said(result) == [(*place, "[0, 1, 2, 3, 4] None") for place in places]


def test_a_hostfile_of_mlx_launch_becomes_a_job_that_runs_with_its_env(cluster):
    hosts = [{"ssh": host, "ips": [cluster.address(host)]} for host in ("node3", "node1")]
    hostfile = json.dumps({"backend": "ring", "envs": ["FLAVOUR=a b"], "hosts": hosts})
    folder = cluster.project({"job.py": GATHER, "ring.json": hostfile})
    cluster.ddpctl("init", "--from", "ring.json", "--python", cluster.python, cwd=folder, check=True)
    result = cluster.ddpctl("run", "job.py", cwd=folder, check=True)

    assert said(result) == [("node1", 1, "[0, 1] a b"), ("node3", 0, "[0, 1] a b")]


def test_the_example_trains_the_same_weights_on_every_rank(cluster):
    folder = cluster.project({name: (EXAMPLE / name).read_text() for name in ("hosts.toml", "train.py")})
    result = cluster.ddpctl("run", cwd=folder, check=True)

    errors = re.findall(r"rank \d of 2: weights are within (\S+)", result.stdout)
    assert len(errors) == 2 and errors[0] == errors[1] and float(errors[0]) < 0.01
