import textwrap

import pytest

from launcher.config.load import load
from launcher.config.model import Overrides
from launcher.contract.errors import ConfigError


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path.resolve() / "resnet"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def loaded(project):
    """loaded(text or bytes, **overrides) gives the Config."""

    def read(content, **overrides):
        data = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
        (project / "hosts.toml").write_bytes(data)
        return load(None, Overrides(**overrides))

    return read


@pytest.fixture
def refused(loaded):
    """refused(text or bytes, **overrides) gives each finding as "message | remedy"."""

    def read(content, **overrides):
        with pytest.raises(ConfigError) as caught:
            loaded(content, **overrides)
        assert all(finding.remedy for finding in caught.value.findings)
        return [f"{finding.message} | {finding.remedy}" for finding in caught.value.findings]

    return read
