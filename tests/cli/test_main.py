import re
import shlex
import subprocess
import sys

import click
import pytest

from launcher import __version__
from launcher.cli.main import VERBS, ddpctl
from tests.support.cluster import run
from tests.support.lab import CHECKOUT
from tests.support.needs import need_program


def command(verb):
    return ddpctl.get_command(click.Context(ddpctl), verb)


def cli(*words, **options):
    return run([sys.executable, "-m", "launcher", *words], text=True, cwd=CHECKOUT, **options)


def test_version():
    assert cli("--version").stdout == f"ddpctl {__version__}\n"


def test_help_lists_every_verb_and_loads_nothing_heavy():
    result = run([sys.executable, "-X", "importtime", "-m", "launcher", "--help"], text=True, cwd=CHECKOUT, check=True)

    assert re.findall(r"^  (\w+)  ", result.stdout, re.MULTILINE) == list(VERBS)
    assert not re.search(r"\| +(logging|rich|paramiko|fabric|torch|launcher\.ops)\b", result.stderr)


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_has_an_example_that_parses(verb):
    examples = re.findall(rf"ddpctl {verb}\b([^\n&|)#]*)", command(verb).help.partition("Example")[2])

    assert examples
    context = click.Context(command(verb), **command(verb).context_settings)
    for example in examples:
        command(verb).make_parser(context).parse_args(shlex.split(example))


@pytest.mark.parametrize("verb", VERBS)
def test_the_reference_has_every_verb_with_exactly_its_options(verb):
    shared = {name for option in ddpctl.params for name in option.opts}
    own = {name for option in command(verb).params for name in option.opts if name.startswith("--")} - shared
    docs = (CHECKOUT / "docs/commands.md").read_text()
    (row,) = re.findall(rf"^\| `{verb}\b[^|]*\|([^|]*)\|", docs.partition("\n## ")[0], re.MULTILINE)

    assert set(re.findall(r"--[\w-]+", row)) == own
    assert all(name in docs for name in shared)


def test_a_mistyped_verb_gets_a_suggestion():
    assert "Did you mean `ddpctl status`?" in cli("stauts").stderr
    assert "Did you mean `ddpctl run train.py`?" in cli("train.py").stderr


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_the_completion_script_is_valid(shell):
    script = cli("completion", shell, check=True).stdout

    assert "_DDPCTL_COMPLETE" in script
    subprocess.run([need_program(shell), "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize(("line", "offers"), [("ddpctl sto", ["stop"]), ("ddpctl logs --ta", ["--tail"])])
def test_bash_completes_verbs_and_options(tmp_path, line, offers):
    (tmp_path / "ddpctl").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m launcher "$@"\n')
    (tmp_path / "ddpctl").chmod(0o755)
    script = f"""
        PATH={tmp_path}:$PATH; eval "$(ddpctl completion bash)"
        COMP_WORDS=({line}); COMP_CWORD={line.count(" ")}; _ddpctl_completion ddpctl; echo "${{COMPREPLY[@]}}"
    """

    assert run([need_program("bash"), "-c", script], text=True, cwd=CHECKOUT).stdout.split() == offers


def exit_of(verb_body):
    """Run the real `main` with a verb that consists of these statements."""
    code = (
        "import atexit, tempfile, threading, click\n"
        "from launcher.cli import main\n"
        "from launcher.cli.verbs import stop\n"
        f"def verb(): {verb_body}\n"
        "stop.command = click.command('stop')(verb)\n"
        "main.main()"
    )
    return run([sys.executable, "-c", code, "stop"], text=True, cwd=CHECKOUT)


def test_exit_handlers_run_and_the_exit_code_is_kept(tmp_path):
    result = exit_of(
        f"main.kept = tempfile.TemporaryDirectory(dir={str(tmp_path)!r}); "
        "atexit.register(print, 'restored', flush=True); return 7"
    )

    assert (result.returncode, result.stdout, list(tmp_path.iterdir())) == (7, "restored\n", [])


def test_a_blocked_thread_does_not_prevent_the_exit():
    assert exit_of("threading.Thread(target=threading.Event().wait).start(); raise KeyboardInterrupt").returncode == 130


@pytest.mark.parametrize("words", [("run", "--json", "--nope"), ("--json", "stauts"), ("logs", "--rank=x", "--json")])
def test_bad_usage_is_json_too(words):
    result = cli(*words)

    assert result.returncode == 2 and result.json()["ok"] is False and result.json()["findings"][0]["message"]
