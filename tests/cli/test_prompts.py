import subprocess
import sys

import pexpect
import pytest

from tests.support.lab import CHECKOUT

PRELUDE = "from launcher.cli.prompts import terminal_prompter\nperson = terminal_prompter()\n"


@pytest.fixture
def terminal():
    children = []

    def start(code, shell='"$@"'):
        argv = ["-c", shell, "sh", sys.executable, "-c", PRELUDE + code]
        children.append(pexpect.spawn("bash", argv, cwd=CHECKOUT, encoding="utf-8", timeout=60))
        return children[-1]

    yield start
    for child in children:
        child.close(force=True)


def test_a_secret_is_not_echoed_and_needs_neither_stdin_nor_stdout(terminal):
    child = terminal("print(person.secret('Password: ')[::-1])", '"$@" </dev/null | tr a-z A-Z')
    child.expect("Password: ")
    child.sendline("hunter")
    assert child.read().split() == ["RETNUH"]


@pytest.mark.parametrize(("typed", "result"), [(["Yes"], "True"), (["maybe", "no"], "False"), ([""], "False")])
def test_only_yes_confirms(terminal, typed, result):
    child = terminal("print(person.confirm('Trust it?'))")
    child.expect_exact("Trust it? [yes/no] ")
    for line in typed:
        child.sendline(line)
    assert child.read().split()[-1] == result


def test_a_servers_words_cannot_drive_the_terminal(terminal):
    assert terminal("person.tell('a\\x1b[2Jb')").read() == "a?[2Jb\r\n"


def test_ctrl_c_at_a_password_brings_the_echo_back(terminal):
    code = "import threading, time\nthreading.Thread(target=person.secret, args=['Password:'], daemon=True).start()\n"
    child = terminal(code + "while True: time.sleep(0.05)", 'trap : INT; "$@"; stty -a')
    child.expect("Password: ")
    child.sendintr()
    assert "echo" in child.read().split()


def test_a_background_job_asks_no_one(terminal):
    assert "None" in terminal("print(person)", 'set -m; "$@" & wait').read()


def test_with_no_terminal_there_is_no_one_to_ask():
    argv = [sys.executable, "-c", PRELUDE + "print(person)"]
    assert subprocess.run(argv, input="", capture_output=True, text=True, cwd=CHECKOUT).stdout == "None\n"
