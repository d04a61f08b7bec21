"""All of torch.distributed through the bridge, as scripts use it, in real processes that load the hook."""

import sys
from pathlib import Path

import pytest

from launcher.bridge.layout import NEWEST_TORCH, OLDEST_TORCH
from tests.support.bridge import Gates
from tests.support.needs import TOOLS, need_program

PARTS = "operations identical_bits objects messages subgroups functional store refusals ddp staged_ddp"
PARTS += " fsdp_and_checkpoint second_world"


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "release",
    [
        pytest.param(None, id="installed"),
        pytest.param(OLDEST_TORCH, id="oldest", marks=pytest.mark.long),
        pytest.param(NEWEST_TORCH, id="newest", marks=pytest.mark.long),
    ],
)
def test_every_operation_gives_gloos_result_and_training_gives_one_processs_weights(tmp_path, release):
    python = need_program("python3.11", TOOLS / "torches/{}.{}/bin".format(*release)) if release else sys.executable
    gates = Gates(tmp_path, "aabc", hidden="bc")
    for output in gates.run("-W", "ignore", Path(__file__).with_name("conformance.py"), tmp_path, python=python):
        assert [line.split()[1] for line in output.splitlines() if line.startswith("passed ")] == PARTS.split()
