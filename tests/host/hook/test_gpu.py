"""A rank that was planned on a GPU. No CUDA build can run here, so a few lines stand in for its torch."""

import os
import subprocess
import sys

import pytest

from launcher.diagnose.texts import remedy_for
from launcher.host.runs.stacks import HOOK_FOLDER

TORCH = """
from types import SimpleNamespace as Names
def init(): raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).\\nPlease update")
__version__, version, cuda = "2.13.0", Names(cuda={cuda!r}), Names(is_available=lambda: {works}, init=init)
"""
JOIN = "import torch.distributed.distributed_c10d as dist; dist.init_process_group('gloo')"


def rank(folder, cuda, works, script=JOIN, **env):
    (folder / "torch/distributed").mkdir(parents=True)
    (folder / "torch/__init__.py").write_text(TORCH.format(cuda=cuda, works=works))
    (folder / "torch/distributed/distributed_c10d.py").write_text("def init_process_group(backend): print('joined')")
    env = {**os.environ, "PYTHONPATH": HOOK_FOLDER, "DDPCTL_HOOKS": "gpu", "DDPCTL_NEEDS_GPU": "1", **env}
    return subprocess.run([sys.executable, "-c", script], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("cuda", "env", "reason"),
    [
        (None, {}, "is built without CUDA"),
        ("13.0", {}, "cannot use one: The NVIDIA driver on your system is too old (found version 12020)."),
        ("13.0", {"CUDA_VISIBLE_DEVICES": "7"}, "cannot use one with CUDA_VISIBLE_DEVICES=7"),
    ],
)
def test_it_fails_with_the_reason_before_it_joins(tmp_path, cuda, env, reason):
    done = rank(tmp_path, cuda, False, **env)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"RuntimeError: this rank was planned on a GPU, but torch 2.13.0 {reason}" in done.stderr
    assert "devices = []" in remedy_for(done.stderr)


@pytest.mark.parametrize(
    ("works", "script", "env"),
    [
        (True, JOIN, {}),
        (False, JOIN, {"DDPCTL_NEEDS_GPU": "0"}),
        (False, f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '-1'; {JOIN}", {}),
    ],
    ids=["it has one", "the hosts file says no", "the script says no"],
)
def test_it_joins_if_it_has_a_gpu_or_wants_none(tmp_path, works, script, env):
    assert rank(tmp_path, "13.0", works, script, **env).stdout == "joined\n"
