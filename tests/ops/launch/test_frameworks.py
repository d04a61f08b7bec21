"""Unmodified Accelerate and Lightning scripts, on the CPU."""

import re

from tests.support.lab import CHECKOUT
from tests.support.needs import need_module
from tests.support.torchrun import project, said


def example(name):
    need_module(name)
    return (CHECKOUT / "scripts" / name / "train.py").read_text()


def assert_one_model_was_trained(result, hosts):
    """`hosts` has each rank's. Ranks start from random weights, so they end alike only if they trained together."""
    lines, size = said(result, r"rank \d of"), len(hosts)
    assert lines, result
    error = re.search(r"within (\S+)", lines[0][2])[1]
    share = f"{60 // size} batches an epoch, weights within {error} of the truth"
    assert lines == [(host, rank, f"rank {rank} of {size}: {share}") for rank, host in enumerate(hosts)]
    assert float(error) < 0.01


def test_accelerate_trains_across_hosts_with_no_setting(cluster):
    folder = project(cluster, {"node1": "", "node2": "procs = 2"}, example("accelerate"))
    assert_one_model_was_trained(cluster.ddpctl("run", cwd=folder, check=True), ["node1", "node2", "node2"])


def test_lightning_trains_across_hosts_once_it_is_told_the_jobs_size(cluster):
    size = "env = { PL_TRAINER_NUM_NODES = 2, PL_TRAINER_DEVICES = 2 }"
    folder = project(cluster, {"node1": "procs = 2", "node2": "procs = 2"}, example("lightning"), job=size)
    assert_one_model_was_trained(cluster.ddpctl("run", cwd=folder, check=True), ["node1", "node1", "node2", "node2"])
