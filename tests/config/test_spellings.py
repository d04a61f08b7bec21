"""One file, saved and typed in many ways."""

import json
import random

import pytest

from launcher.config import ranges
from launcher.config.schema import SCHEMA
from launcher.contract.errors import ConfigError

CLEAN = """hosts = ["local", "gpu[1-2]"]
[defaults]
procs = 2
devices = [0, 1]
[job]
script = "src/train.py"
env = { CITY = "Zürich" }
secrets = ["HF_TOKEN"]
master_port = 29600
hang_after = "90m"
on_hang = "stop"
[sync]
max_size = "2GB"
"""
RESPELLINGS = [
    ('["local", "gpu[1-2]"]', '"LOCAL, gpu\uff11, gpu2"'),
    ("procs = 2", 'Procs = " 2"'),
    ("[0, 1]", '"0,1"'),
    ("[job]", "[Job]  # the job"),
    ('"src/train.py"', "'.\\src\\train.py'"),
    ('["HF_TOKEN"]', '"HF_TOKEN"'),
    ("master_port = 29600", 'master-port = "29600"'),
    ('"90m"', '"1 h 30 mins"'),
    ('"stop"', '"Stop"'),
    ('"2GB"', '"2000 mb"'),
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
ODD_VALUES = ["0", "-1", "1e400", "nan", "true", '""', '" "', '"-"', '"\\u0000"', '"٣"', "[]", "[[]]", "[{}]", "{}"]
ODD_VALUES += ["{ a = {} }", "{ limits = 1 }", "1979-05-27", "07:32:00", '"' + "9" * 5000 + '"', '"a[1-2]"', '["", 1]']


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_spellings_and_encodings_gives_the_same_config(loaded, seed):
    rng, text = random.Random(seed), CLEAN
    for old, new in rng.sample(RESPELLINGS, rng.randint(0, len(RESPELLINGS))):
        assert old in text
        text = text.replace(old, new)
    saved = text.replace("\n", rng.choice(["\n", "\r\n", "\r", " \t\n\n"])).encode(ENCODINGS[seed % len(ENCODINGS)])
    assert loaded(saved) == loaded(CLEAN)


def assert_loads_or_explains(loaded, text):
    try:
        config = loaded(text.encode())
    except ConfigError as error:
        assert all(finding.message.startswith("hosts.toml") and finding.remedy for finding in error.findings), text
    else:
        assert config.hosts or config.kubernetes, text


def test_a_damaged_file_loads_or_is_explained(loaded):
    rng = random.Random(0)
    for _ in range(1000):
        text = list(CLEAN)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text[at : at + rng.randint(0, 3)] = rng.choice(["", *"\"'[]{}=.,-\\\n #0é\u201c\0"])
        assert_loads_or_explains(loaded, "".join(text))


@pytest.mark.parametrize("table", SCHEMA)
def test_any_value_for_any_key_loads_or_is_explained(loaded, table):
    head = {"hosts": "[hosts.a]", "kubernetes": "[kubernetes]"}.get(table, f'hosts = ["a"]\n[{table}]')
    for name in SCHEMA[table]:
        rest = "".join(f"{n} = {s.example}\n" for n, s in SCHEMA[table].items() if s.required and n != name)
        for value in ODD_VALUES:
            assert_loads_or_explains(loaded, f"{head}\n{rest}{name} = {value}")


def test_arguments_arrive_as_they_were_written(loaded):
    rng = random.Random(0)
    for _ in range(200):
        args = ["".join(rng.choices(" \"'\\$(){}[],#=\néx😀", k=rng.randint(0, 8))) for _ in range(3)]
        text = f'hosts = ["a"]\n[job]\nargs = {json.dumps(args, ensure_ascii=False)}'
        assert loaded(text).job.program.args == tuple(args)


def test_a_range_stands_for_the_numbers_that_it_was_made_from():
    rng = random.Random(0)
    for _ in range(500):
        width = rng.randint(1, 4)
        spans = [(first, first + rng.randint(0, 12)) for first in rng.sample(range(120), rng.randint(1, 4))]
        group = ",".join(f"{a:0{width}}" if a == b else f"{a:0{width}}-{b:0{width}}" for a, b in spans)
        assert ranges.split(f"a,n[{group}].lan,b") == ["a", f"n[{group}].lan", "b"]
        assert ranges.expand(f"n[{group}].lan") == [f"n{n:0{width}}.lan" for a, b in spans for n in range(a, b + 1)]
