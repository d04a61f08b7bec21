import pytest

from tests.support.scripted import scripted_api


@pytest.fixture(scope="module")
def running_api():
    with scripted_api(key="sesame", alias="org/tiny") as api:
        yield api


@pytest.fixture
def api(running_api):
    running_api.engine.say()
    return running_api
