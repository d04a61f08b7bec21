import re
import time

import pytest

from launcher.contract.errors import ConfigError
from launcher.contract.events import Lines
from launcher.ops.runs.filters import select
from tests.support.queue import SlotProject

OLD, NEW = Lines("a", "trial1", "loss 1\nacc 2\n", 1e9), Lines("a", "trial12-1", "acc 3\n", time.time())


def test_lines_are_chosen_by_pattern_time_and_trial():
    assert list(select([OLD, NEW], "^loss", None, None)) == [OLD._replace(text="loss 1\n")]
    assert [list(select([OLD, NEW], None, since, None)) for since in ("1d", "2010-01-01", 1.1e9)] == [[NEW]] * 3
    assert [list(select([OLD, NEW], None, None, trial)) for trial in (1, 12)] == [[OLD], [NEW]]


@pytest.mark.parametrize(("grep", "since"), [("(", None), (None, "lunch")])
def test_a_bad_pattern_or_time_is_refused_before_any_line_is_read(grep, since):
    with pytest.raises(ConfigError):
        select([], grep, since, None)


@pytest.mark.slow
def test_logs_shows_the_matching_lines_with_their_times(tmp_path):
    ddpctl = SlotProject(tmp_path, {"job.py": "print('loss 1\\nacc 2')"}, hosts=1)
    ddpctl("run", "job.py", check=True)
    shown = ddpctl("logs", "--grep", "acc", "--since", "1h", "--timestamps").stdout
    assert re.fullmatch(r"\[local:0\] \d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3} acc 2\n", shown)
