"""One 4-bit model on MLX and torch for Linux, and on torch for Windows under Wine."""

import contextlib
import http.client
import json
import sys

import numpy as np
import pytest

from tests.support.models import add_tokenizer, mlx_logits, texts, tiny_model
from tests.support.needs import need, need_module
from tests.support.sshd import free_port
from tests.support.wine import TORCH_PYTHON, WindowsHost, windows_path

need_module("mlx_lm")


@pytest.mark.long
@pytest.mark.timeout(900)
def test_three_kinds_of_stage_serve_one_four_bit_model(wine, tmp_path):
    need(
        (TORCH_PYTHON.parents[1] / "Lib/site-packages/zmq").exists(), "the server for Windows (.ci/setup.d/windows.sh)"
    )
    (tmp_path / "no_torch").mkdir()
    (tmp_path / "no_torch/sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\nprint('no torch')")
    box = WindowsHost(tmp_path, wine)
    port, tokens = free_port(), texts()[0]
    # Wine has this machine's addresses.
    hosts = f"""
        [hosts.apple]
        address = "127.0.0.1"
        ssh = "local"
        engine = "mlx"
        env = {{ PYTHONPATH = {json.dumps(str(tmp_path / "no_torch"))} }}
        layers = 2
        [hosts.penguin]
        address = "127.0.0.1"
        ssh = "local"
        layers = 1
        [hosts.box]
        address = "127.0.0.1"
        python = '{windows_path(TORCH_PYTHON)}'
        layers = 2
        [defaults]
        env = {{ OMP_NUM_THREADS = "1" }}
        python = {json.dumps(sys.executable)}
        [job]
        master_port = {free_port()}
        [serve]
        model = "model"
        quantize = "int4"
        port = {port}
    """
    project = box.project({"hosts.toml": hosts})
    tiny_model("llama", project / "model")
    add_tokenizer(project / "model")
    options = {"cwd": project, "env": {"HF_HOME": str(tmp_path / "hub")}, "check": True, "timeout": 600}
    try:
        box.ddpctl("start", **options)
        rows = box.ddpctl("test", "--json", **options).json()["measurements"]
        body = json.dumps({"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            found = json.load(connection.getresponse())["choices"][0]["logprobs"]["token_logprobs"][1:]
        logs = box.ddpctl("logs", **options).stdout
    finally:
        box.ddpctl("stop", **options)
        box.sshd.stop()
    assert {row["name"]: row["value"] for row in rows}["stages"] == 3
    assert "[apple:0] stage 0: layers 0-1 of 5, mlx" in logs
    assert "[apple:0] no torch" in logs
    assert "[penguin:1] stage 1: layers 2-2 of 5, torch" in logs
    assert "[box:2] stage 2: layers 3-4 of 5, torch" in logs
    assert "unpacks weights" not in logs
    (sent,) = wine.home.glob(".ddpctl/models/*/*/*/config.json")
    assert json.loads(sent.read_text())["quantization"]["bits"] == 4
    (converted,) = tmp_path.glob("hub/assets/ddpctl/*")
    logits = mlx_logits(converted)[0][:-1]  # of the whole model in mlx-lm
    expected = logits[range(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(-1))
    assert np.abs(found - expected).mean() < 0.1 * logits.std()
