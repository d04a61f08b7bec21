import json
from typing import Literal, NamedTuple

import pytest

from launcher.contract.records import from_data, to_data
from launcher.contract.status import Cause, Endpoint, RankStatus, RunStatus


def test_a_nested_record_survives_json():
    cause = Cause("a", 1, "oh", frames=("x", "y"))
    status = RunStatus("job", "failed", master=Endpoint("::1", 5), ranks=(RankStatus(1, "a", "failed"),), cause=cause)

    assert from_data(RunStatus, json.loads(json.dumps(to_data(status)))) == status


def test_a_record_may_gain_fields_between_releases():
    assert from_data(RunStatus, {"job": "job", "state": "none", "from_the_future": 1}) == RunStatus("job", "none")


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ("oops", "expected RunStatus, got str"),
        (None, "expected RunStatus, got NoneType"),
        (["job"], "expected a list of"),
        ({"job": "job"}, "RunStatus.state is missing"),
        ({"job": None, "state": "none"}, "RunStatus.job: expected str"),
        ({"job": "job", "state": "none", "notes": "one"}, "RunStatus.notes: expected list"),
        ({"job": "job", "state": "none", "master": {"address": "a", "port": "1"}}, "Endpoint.port: expected int"),
    ],
)
def test_data_of_another_shape_is_refused(data, complaint):
    with pytest.raises(ValueError, match=complaint):
        from_data(RunStatus, data)


def test_a_literal_field_takes_a_word_from_a_later_release():
    class Light(NamedTuple):
        colour: Literal["red", "green"]
        seconds: float | None = None

    assert from_data(Light, {"colour": "amber", "seconds": 3}) == Light("amber", 3)
    with pytest.raises(ValueError, match="expected str"):
        from_data(Light, {"colour": 1})
