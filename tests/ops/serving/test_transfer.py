"""Sending a slice through a real agent."""

import contextlib
from pathlib import Path

import pytest

from launcher.config.model import Host
from launcher.contract.blocks import BLOCK
from launcher.host.transfer.draft import draft_path, drafts_in
from launcher.models.slices import slice_for
from launcher.models.source import open_folder
from launcher.ops.serving.transfer import folder_on, send_slice
from launcher.remote.fleet import Fleet
from tests.support.models import tiny_model
from tests.support.needs import need_module

need_module("transformers")

HOST = Host("near", "local")


@pytest.fixture
def source(tmp_path):
    tiny_model("llama", tmp_path, vocab_size=60_000)  # an embedding of several chunks
    return open_folder(tmp_path)


def send(source, layers):
    """Returns the folder, and how many bytes travelled."""
    events = []
    with contextlib.closing(Fleet([HOST])) as fleet:
        agent = fleet.agent(HOST)
        send_slice(source, layers, agent, events.append)
        return Path(folder_on(agent.name, agent.identity, source)), events[-1].total if events else 0


def assert_whole(folder, source, layers):
    for piece in slice_for(source, layers):
        assert (folder / piece.name).read_bytes() == b"".join(piece.chunks())


def test_only_what_a_host_lacks_is_sent(source):
    folder, sent = send(source, range(2))
    assert sent == sum(piece.size for piece in slice_for(source, range(2)))
    assert send(source, range(2))[1] == 0
    assert send(source, range(3))[1] == (folder / "model-layer-002.safetensors").stat().st_size
    assert_whole(folder, source, range(3))


@pytest.mark.parametrize("damaged", [False, True])
def test_a_transfer_that_was_cut_off_resumes_with_the_blocks_that_are_intact(source, damaged):
    folder, _ = send(source, range(2))
    finished = folder / "model-embedding.safetensors"
    content, kept = finished.read_bytes(), 4 * BLOCK
    finished.unlink()
    draft = Path(draft_path(drafts_in(str(folder)), finished.name))
    draft.parent.mkdir(parents=True)
    draft.write_bytes(content[: kept - 1] + bytes([content[kept - 1] ^ damaged]))
    assert send(source, range(2))[1] == len(content) - kept + BLOCK * damaged
    assert_whole(folder, source, range(2))
