"""Ranks as threads of the test's own process, each with a mesh of its own through real gates."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.bridge import Gates


class Ranks:
    def __init__(self, gates, peer_timeout):
        from launcher.bridge.mesh import Mesh
        from launcher.bridge.messages import Messages

        self.meshes = [Mesh(layout, rank) for rank, layout in enumerate(gates.layouts(peer_timeout))]
        self._messages = [Messages(mesh) for mesh in self.meshes]
        self._groups = []
        assert not any(self.each(lambda rank: self.meshes[rank].connect(120)))

    def group(self, label="the default group", timeout=120, island=None):
        """Every rank's end of a new group."""
        import torch.distributed as dist

        from launcher.bridge.channel import Channel
        from launcher.bridge.group import Group
        from launcher.bridge.island import Island

        store, made = dist.HashStore(), []
        for mesh, messages in zip(self.meshes, self._messages, strict=True):
            channel = Channel(mesh, label, label, range(len(self.meshes)), timeout)
            made.append(Group(channel, (island or Island)(channel, store, nccl=False), messages, label, store))
        self._groups += made
        return made

    def each(self, function, ranks=None):
        """Call it with each rank, all at once. Returns what each call returned or raised."""
        ranks = range(len(self.meshes)) if ranks is None else ranks
        with ThreadPoolExecutor(len(ranks)) as pool:
            futures = [pool.submit(function, rank) for rank in ranks]
            return [future.exception() or future.result() for future in futures]

    def close(self):
        for mesh in self.meshes:
            mesh.close()
        for group in self._groups:
            group.shutdown()


@pytest.fixture
def make_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    made = []

    def make(hosts="abc", peer_timeout=120.0):
        made.append(Ranks(Gates(tmp_path, hosts), peer_timeout))
        return made[-1]

    yield make
    for ranks in made:
        ranks.close()
