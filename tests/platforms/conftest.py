import pytest

from tests.support.wine import Wine


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    machine = Wine(tmp_path_factory.mktemp("wine"))
    yield machine
    machine.stop()
