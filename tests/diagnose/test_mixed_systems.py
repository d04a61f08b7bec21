"""Gloo cannot join ranks on different systems. The hosts' facts are made up."""

import pytest

from launcher.diagnose.checks import check_sites
from launcher.plan import roles
from launcher.plan.network import Site
from tests.support.planning import configure, survey


def findings(folder, families, needs, first=""):
    config = configure(folder, f'[hosts.a]\n{first}\n[hosts.b]\n[hosts.c]\n[job]\nscript = "t.py"\n[torchrun]')
    system = dict(zip("abc", families, strict=True))
    sites = [
        Site(host, survey(config, host, f"192.0.2.{number}", family=system[host.name]))
        for number, host in enumerate(roles.members(config), 1)
    ]
    return [found for found in check_sites(config, sites, dict.fromkeys("abc", needs)) if "Gloo" in found.message]


@pytest.mark.parametrize(
    ("one", "other", "mix"),
    [
        ("darwin", "windows", "macOS (a) and Windows (b, c)"),
        ("darwin", "linux", "macOS (a) and Linux (b, c)"),
        ("linux", "windows", "Linux (a) and Windows (b, c)"),
    ],
)
def test_torch_ranks_on_two_systems_are_refused_with_the_way_out(tmp_path, one, other, mix):
    (found,) = findings(tmp_path, (one, other, other), ("torch",))
    assert found.severity == "error" and mix in found.message and "procs = 0" in found.remedy


def test_a_mac_may_coordinate_windows_ranks(tmp_path):
    assert findings(tmp_path, ("darwin", "windows", "windows"), ("torch",), "procs = 0") == []


def test_a_program_that_cannot_be_read_gets_a_warning_and_one_without_torch_gets_nothing(tmp_path):
    families = ("darwin", "linux", "linux")
    assert [found.severity for found in findings(tmp_path, families, None)] == ["warning"]
    assert findings(tmp_path, families, ("mlx",)) == []
