import shutil
from types import SimpleNamespace

import pytest

from launcher.contract.errors import Refused
from launcher.host.agent.calls import weights

PLACE = ["host", "model", "v2"]


@pytest.fixture
def session(tmp_path):
    made = SimpleNamespace(state=str(tmp_path))
    for place in (["host", "other", "v1"], ["host", "model", "v1"], PLACE):
        weights.prepare(made, place, {})
        for name in ("kept", "spare"):
            tmp_path.joinpath("models", *place, name).write_bytes(b"data")
    return made


def stored(tmp_path):
    store = tmp_path / "models/host"
    return {path.relative_to(store).as_posix() for path in store.rglob("*") if path.is_file()}


def test_files_from_earlier_runs_stay_while_there_is_room(session, tmp_path):
    assert list(weights.prepare(session, PLACE, {"kept": 4, "new": 10})) == ["new"]
    assert len(stored(tmp_path)) == 6


def test_a_full_disk_costs_only_this_models_unneeded_files_and_is_then_refused(session, tmp_path):
    with pytest.raises(Refused, match=r"needs .* more on disk, and .* is free"):
        weights.prepare(session, PLACE, {"kept": 4, "new": 2 * shutil.disk_usage(tmp_path).total})
    assert stored(tmp_path) == {"other/v1/kept", "other/v1/spare", "model/v2/kept"}


@pytest.mark.parametrize("name", ["..", "../x", ""])
def test_a_name_cannot_leave_the_store(session, name):
    with pytest.raises(Refused, match="no place"):
        weights.prepare(session, PLACE, {name: 4})
