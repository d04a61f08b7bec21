import json

from launcher.contract.records import from_data, to_data
from launcher.contract.status import Cause, Master, RankStatus, RunStatus


def test_a_nested_record_survives_json():
    cause = Cause("a", 1, "oh", frames=("x", "y"))
    status = RunStatus("job", "failed", master=Master("::1", 5), ranks=(RankStatus(1, "a", "failed"),), cause=cause)

    assert from_data(RunStatus, json.loads(json.dumps(to_data(status)))) == status


def test_a_record_may_gain_fields_between_releases():
    assert from_data(RunStatus, {"job": "job", "state": "none", "from_the_future": 1}) == RunStatus("job", "none")
