import pytest

from tests.support.llama import real_gguf


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The first of the real model's two files."""
    return real_gguf(tmp_path_factory.mktemp("gguf") / "smol-Q8_0.gguf", split_max_tensors=200)
