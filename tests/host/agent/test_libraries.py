import os
from types import SimpleNamespace

from launcher.host import system
from launcher.host.agent.libraries import prune_libraries


def test_only_libraries_that_have_long_been_unused_are_removed(tmp_path):
    for name in ("own", "recent", "old"):
        (tmp_path / "lib" / name / "launcher").mkdir(parents=True)
    for name in ("own", "old"):
        os.utime(tmp_path / "lib" / name, (1, 1))

    prune_libraries(SimpleNamespace(system=system.current(), state=str(tmp_path), library=str(tmp_path / "lib/own")))

    assert sorted(os.listdir(tmp_path / "lib")) == ["own", "recent"]
