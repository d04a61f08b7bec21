import pytest

from launcher.cli.terminal import Terminal


@pytest.mark.parametrize(
    ("text", "completed"),
    [
        (
            "See `ddpctl status`; `ddpctl stop`",
            "See `ddpctl status -H a,b --name 'my job'`; `ddpctl stop -H a,b --name 'my job'`",
        ),
        ("ddpctl logs --rank 2", "ddpctl logs -H a,b --name 'my job' --rank 2"),
        ("end it with `ddpctl stop -H c`", "end it with `ddpctl stop --name 'my job' -H c`"),
        ("ddpctl tries again", "ddpctl tries again"),
    ],
)
def test_a_suggested_command_acts_on_the_job_that_the_user_chose(text, completed, capfd):
    assert Terminal(json=False, verbose=False, choice={"-H": "a,b", "--name": "my job"}).hint(text) == completed
    assert Terminal(json=False, verbose=False).hint(text) == text
