"""Questions that the tests' sshd cannot be made to ask, written to the format of OpenSSH's source."""

import pytest

from launcher.remote.ssh.answers import Answers
from launcher.remote.ssh.target import Target


def ask_twice(person, question, style=""):
    answers, replies = Answers(person), []
    for host in "ab":
        with answers.login(Target(host)) as login:
            replies.append(answers.answer(login, question.format(host), style))
    return replies


@pytest.mark.parametrize("question", ["(ml@{}) Password: ", "Password:", "(ml@{0}) Password for ml@{0}:"])
def test_a_keyboard_interactive_password_is_shared(site, question):
    assert ask_twice(site.sit_down("one", "two"), question) == ["one", "one"]


@pytest.mark.parametrize(
    "question", ["(ml@{}) Verification code: ", "One-time password (OATH) for `ml': ", "(ml@{}) New password: "]
)
def test_a_one_time_code_is_never_used_twice(site, question):
    assert ask_twice(site.sit_down("one", "two"), question) == ["one", "two"]


def test_a_request_to_touch_a_key_is_shown_and_not_asked(site):
    person = site.sit_down()
    ask_twice(person, "Confirm user presence for key ED25519-SK", "none")
    assert (person.told, person.asked) == (["Confirm user presence for key ED25519-SK"], [])
