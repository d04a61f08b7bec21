"""Hub names, against a stand-in for the hub. Its client reads its settings when it is imported, so in a process."""

import os
import sys

import pytest

from tests.support.cluster import run
from tests.support.hub import serving_as_hub
from tests.support.lab import CHECKOUT
from tests.support.llama import outline

pytestmark = pytest.mark.slow

OPEN = """
import sys
from launcher.contract.errors import Refused
from launcher.models.gguf.source import download, open_hub
for tag in sys.argv[2:]:
    try:
        source = open_hub("org/m-GGUF", tag or None)
    except Refused as refusal:
        print(" ".join(str(refusal).split()))
        continue
    if sys.argv[1] == "download":
        download(source, lambda event: None)
    there = [(source.folder / file.name).exists() for file in source.gguf.files]
    print(source.gguf.number("block_count"), there)
"""


def test_a_tag_is_planned_from_headers_downloaded_alone_and_then_needs_no_network(tmp_path):
    outline(tmp_path / "hub/m-Q4_K_M.gguf", layers=3)
    outline(tmp_path / "hub/m-Q8_0.gguf", layers=5, split_max_tensors=3)
    with serving_as_hub(tmp_path / "hub") as hub:
        hub.files = {f"big/{name}" if "Q8" in name else name: data for name, data in hub.files.items()}
        env = {**os.environ, "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
        env["HF_HUB_CACHE"] = str(tmp_path / "cache")

        def opened(*words, **more):
            argv = [sys.executable, "-c", OPEN, *words]
            return run(argv, env={**env, **more}, cwd=CHECKOUT, text=True, check=True).stdout.splitlines()

        usual, split, unknown = opened("plan", "", "q8_0", "Q2_K")
        assert (usual, split, hub.downloads) == ("3 [False]", "5 [False, False]", [])
        assert "no file for Q2_K" in unknown and "m-Q4_K_M.gguf" in unknown
        assert opened("download", "Q8_0") == ["5 [True, True]"]
        assert hub.downloads == [f"big/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
        assert opened("plan", "Q8_0", HF_HUB_OFFLINE="1") == ["5 [True, True]"]
