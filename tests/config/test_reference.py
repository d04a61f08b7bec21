"""The schema, the model, the reference page and the example agree."""

import dataclasses
import re
import tomllib
from pathlib import Path

import pytest

from launcher.config import model
from launcher.config.kubernetes import Kubernetes
from launcher.config.ranges import MAX_HOSTS
from launcher.config.schema import SCHEMA

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/hosts-file.md").read_text()
RECORDS = {"job": model.Job, "sync": model.Sync, "logs": model.Logs, "api": model.Api, "serve": model.Serve}
RECORDS |= {"torchrun": model.Torchrun, "kubernetes": Kubernetes}


def documented(table):
    section = re.search(rf"^### `\[{table}(\.NAME)?\]`\n(.*?)^##", PAGE, re.MULTILINE | re.DOTALL)[2]
    return dict(re.findall(r"^\| `(\w+)` \| ?(.*?) \|", section, re.MULTILINE))


def read(table, name, value):
    return SCHEMA[table][name].read(tomllib.loads(f"value = {value}")["value"])


@pytest.mark.parametrize("table", SCHEMA)
def test_the_reference_lists_exactly_the_keys_of_the_schema(table):
    inherited = SCHEMA["defaults"].keys() if table == "hosts" else set()
    assert documented(table).keys() == SCHEMA[table].keys() - inherited


@pytest.mark.parametrize("table", RECORDS)
def test_the_documented_defaults_are_those_of_the_model(table):
    rows = documented(table)
    for field in dataclasses.fields(RECORDS[table]):
        if field.name in rows and isinstance(field.default, str | int | float):
            assert read(table, field.name, rows[field.name].split("`")[1]) == field.default


@pytest.mark.parametrize("table", SCHEMA)
def test_the_examples_that_remedies_give_are_valid(table):
    for name, setting in SCHEMA[table].items():
        assert read(table, name, setting.example)


def test_the_reference_states_the_limit_and_its_samples_load(loaded):
    assert f"at most {MAX_HOSTS} hosts" in PAGE
    assert [len(loaded(sample).hosts) for sample in re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)] == [6, 3]


def test_both_clusters_of_the_example_load(loaded):
    example = (ROOT / "hosts.toml.example").read_text()
    assert [(host.local, host.network) for host in loaded(example).hosts] == [(True, "bridge0"), (False, "bridge0")]
    lan = re.sub(r"(?m)^# ?", "", example.rpartition("# == ")[2].partition("\n")[2])
    assert [host.name for host in loaded(lan).hosts] == ["gpu01", "gpu02", "gpu03", "gpu04", "10.0.0.25"]
