import concurrent.futures

import pytest

from launcher.contract.errors import Refused
from tests.support.needs import need_module
from tests.support.sshd import free_port

need_module("zmq")

from launcher.serve.link import Link  # noqa: E402
from launcher.serve.step import Step  # noqa: E402


def link(rank, port, key="right", **more):
    group = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return Link({**group, "DDPCTL_LINK_KEY": key, **more}, timeout=120)


@pytest.fixture
def links():
    made = []
    yield lambda *args, **more: made.append(link(*args, **more)) or made[-1]
    for one in made:
        one._context.destroy(linger=0)


def test_a_stage_with_another_key_is_turned_away_and_harms_nothing(links):
    port = free_port()
    first, second = links(0, port), links(1, port)
    with pytest.raises(Refused, match="turned stage 1 away"):
        links(1, port, "wrong").join()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(Link.join, (first, second)))
    first.send(Step([], release=[7]))
    assert second._receive().release == [7]


def test_the_master_port_is_left_to_torchruns_own_store(links):
    port = free_port()
    assert links(0, port - 1, TORCHELASTIC_USE_AGENT_STORE="True")._own.port == port
