import os
import time
from pathlib import Path

import pytest

from launcher.contract.blocks import BLOCK
from launcher.contract.status import Endpoint
from launcher.host.share.exchange import Fetcher, Offer
from launcher.host.share.pace import Pace
from launcher.host.share.store import Store
from launcher.host.share.watcher import Watcher
from launcher.host.system import current
from launcher.host.transfer.draft import Draft, draft_path
from launcher.host.transfer.peers import PeerServer


@pytest.mark.slow
def test_a_file_arrives_though_comparing_it_with_the_old_one_outlasts_the_timeout(tmp_path, monkeypatch):
    timeout, data = 2.0, os.urandom(BLOCK)
    for host, content in (("a", data), ("b", data[::-1])):
        (tmp_path / host).mkdir()
        (tmp_path / host / "last").write_bytes(content)
    theirs, ours = (Store(str(tmp_path / host), ["last"], host) for host in "ab")
    Watcher(theirs, current(), time.time).begin()
    pace, reuse = Pace(lambda: False), Draft.reuse
    offer, fetcher = Offer(pace), Fetcher("secret", timeout, pace, None)
    offer.store, server = theirs, PeerServer("127.0.0.1", "secret", timeout, offer.answer)
    monkeypatch.setattr(Draft, "reuse", lambda *args: time.sleep(timeout + 0.5) or reuse(*args))
    try:
        fetcher.stage(ours, "last", theirs.files["last"].version, Endpoint("127.0.0.1", server.port))
    finally:
        fetcher.hang_up()
        server.close()
    assert Path(draft_path(ours.drafts, "last")).read_bytes() == data
