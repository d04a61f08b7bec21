from types import SimpleNamespace

from launcher.config.model import Serve
from launcher.ops.serving.workload import Serving


def test_a_controller_that_attaches_later_derives_the_same_link_key_and_another_run_does_not():
    first, later, other = (Serving(Serve("m")).keys(SimpleNamespace(token=token)) for token in ("aa11", "aa11", "bb22"))
    assert first == later != other
    assert "aa11" not in first["DDPCTL_LINK_KEY"]
