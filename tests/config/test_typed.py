"""From the words after `run`, and from the API's arguments, to a program."""

from pathlib import Path

import click
import pytest

from launcher import Cluster, ConfigError
from launcher.cli.options import Shared
from launcher.cli.verbs.plan import command
from launcher.project.files import scan

WITH_SCRIPT = 'hosts = ["a"]\n[job]\nscript = "t.py"\nargs = ["old"]\n'


@pytest.fixture
def typed(project, monkeypatch):
    """typed(command line) gives the one host."""
    monkeypatch.setattr(Shared, "terminal", type("Quiet", (), {"show": None, "prompter": lambda: None}))

    def read(line, files=(), hosts=WITH_SCRIPT):
        for name, text in {"hosts.toml": hosts, **dict(files)}.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text)
        shared = Shared()
        with shared.cluster(**command.make_context("plan", line.split(), obj=shared).params) as cluster:
            return cluster.config.hosts[0]

    return read


@pytest.mark.parametrize(
    ("line", "runs"),
    [
        ("", "python t.py old"),
        ("-- c.yaml", "python t.py c.yaml"),
        ("--procs 2 -- config/tiny.py --iters=9", "python t.py config/tiny.py --iters=9"),
        ("-- -- -x", "python t.py -- -x"),
        ("+lr=0.1 b=2", "python t.py +lr=0.1 b=2"),
        ("x.py -- -m y", "python x.py -- -m y"),
        ("-m pkg.train --name x -c y", "python -m pkg.train --name x -c y"),
        ("--module=pkg.train -- a", "python -m pkg.train a"),
        ("-m pkg.train", "python -m pkg.train"),
        ("python3 -m x -v", "python -m x -v"),
        ("python -u x.py", "python -u x.py"),
        ("bash x.sh 1", "bash x.sh 1"),
        ("plain.sh 1", "bash plain.sh 1"),
        ("./strict", "sh -eu strict"),
        ("tool", "python tool"),
        ("/opt/nowhere/train -x", "/opt/nowhere/train -x"),
    ],
)
def test_the_words_choose_the_program(typed, line, runs):
    files = {"plain.sh": "true", "strict": "#!/bin/sh -eu\r\n", "tool": "#!/usr/bin/env python3\n"}
    assert " ".join(typed(line, files).program.words) == runs


def test_two_dashes_lead_a_command_where_the_file_has_no_program(typed):
    assert typed("-- x.py -v", hosts='hosts = ["a"]').program.words == ("python", "x.py", "-v")


def test_a_data_file_is_not_run(typed):
    with pytest.raises(ConfigError, match=r"ddpctl run -- c\.yaml"):
        typed("c.yaml")


@pytest.mark.parametrize("line", ["NGPU=4 ./train.sh", "NGPU=4 A=b python x.py", "NGPU=4 x.py"])
def test_variables_before_a_program_do_not_become_arguments_of_the_files_own(typed, line):
    with pytest.raises(ConfigError, match="--env NGPU=4"):
        typed(line)
    assert typed("LR=4 MODEL=x.py").program.args == ("LR=4", "MODEL=x.py")


def test_paths_typed_in_a_subfolder_are_respelled_and_other_words_are_not(typed, project, monkeypatch):
    typed("", dict.fromkeys(["sub/data/in.txt", "sub/c.yaml", "sub/train/x", "sub/pkg/x.py", "top.txt"], ""))
    monkeypatch.chdir(project / "sub")
    paths = "data/in.txt --c=c.yaml out=data/new.pt --data data ../top.txt"
    others = "train --mode train org/model 0.5 ../../outside /abs"
    expected = f"sub/data/in.txt --c=sub/c.yaml out=sub/data/new.pt --data sub/data top.txt {others}"
    assert " ".join(typed(f"main.py {paths} {others}").program.args) == expected
    assert typed("-m pkg.x").env == {"PYTHONPATH": "sub"}


def test_env_and_devices_win_over_the_file(typed):
    host = typed("--env A=1=2 --env B= --devices 2,3", hosts='[hosts.a]\nenv = { A = "x", CUDA_VISIBLE_DEVICES = "0" }')
    assert (host.env, host.devices) == ({"A": "1=2", "B": ""}, (2, 3))
    with pytest.raises(ConfigError, match="ddpctl sets RANK"):
        typed("--env RANK=1")
    with pytest.raises(click.BadParameter, match="NAME=VALUE"):
        typed("--env A")


@pytest.mark.parametrize(
    ("text", "launcher"),
    [
        ("A=1 torchrun \\\n --nproc-per-node 2 t.py", "bare"),
        ("python -m torch.distributed.run --standalone t.py", "placed"),
        ("accelerate launch t.py", "bare"),
        ("# or: torchrun t.py\necho no torchrun here\npython t.py", None),
    ],
)
def test_a_script_that_starts_ranks_itself_runs_once_on_a_host(typed, text, launcher):
    for line in ("go.sh", "bash go.sh"):
        host = typed(line, {"go.sh": text})
        assert (host.program.launcher, host.procs) == (launcher, launcher and 1)


@pytest.mark.parametrize("home", ["$HOME", "${HOME}", "%USERPROFILE%"])
def test_the_homes_variable_is_the_home_and_any_other_is_refused(loaded, refused, home):
    (host,) = loaded(f'[hosts.a]\nworkdir = "{home}/proj"\npython = "{home}/v/python"').hosts
    assert (host.workdir, host.python) == ("~/proj", "~/v/python")
    assert "holds $USER, which no shell expands" in refused('[hosts.a]\nworkdir = "/scratch/$USER/x"')[0]


@pytest.mark.parametrize("line", ["module\u00a0load cuda", "export A=\u201cb c\u201d", "conda activate \u2013stack x"])
def test_an_activate_line_that_was_pasted_from_a_page_is_refused(loaded, refused, line):
    assert "typographic" in refused(f"[hosts.a]\nactivate = '{line}'")[0]
    assert loaded(f"[hosts.a]\nactivate = 'echo \"{line}\"'").hosts[0].activate == f'echo "{line}"'


def test_patterns_that_are_spelled_as_paths_match(loaded, refused, project):
    for name in ("ckpt/a", "data/raw/b", "data/c.pt", "src/ckpt/kept"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).touch()
    config = loaded("hosts = ['a']\n[sync]\nexclude = ['./ckpt', 'data\\raw', '.\\data\\*.pt']")
    assert [file.name for file in scan(project, config.sync)] == ["hosts.toml", "src/ckpt/kept"]
    assert "can match nothing" in refused("hosts = ['a']\n[sync]\nexclude = ['../x']")[0]


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "x = {{ y = 1, {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", ' "a b" ', "'a'"])
def test_a_key_of_very_many_parts_is_refused_before_it_is_parsed(refused, form, part):
    assert "line 2: a key has more than 50 parts" in refused("#\n" + form.format(".".join([part] * 20_000)))[0]


def test_the_api_takes_paths_and_refuses_what_it_would_misread(project):
    (project / "hosts.toml").write_text(WITH_SCRIPT)
    with Cluster(script=Path("x.py"), python=Path("/py"), args=[Path("a"), 3], devices=(1,), env={"A": 1}) as cluster:
        (host,) = cluster.config.hosts
    assert (host.program.words, host.python) == (("python", "x.py", "a", "3"), "/py")
    assert (host.devices, host.env) == ((1,), {"A": "1"})
    with pytest.raises(ConfigError, match="list of words"):
        Cluster(args="0 --x")
    with pytest.raises(ConfigError, match="hosts is empty"):
        Cluster(hosts=[])
