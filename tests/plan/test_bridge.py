"""When the bridge steps in, and how it is laid out. The hosts' facts are written by hand."""

from dataclasses import replace
from pathlib import Path

import pytest

from launcher.config.model import Config, Job, Program, Serve, Torchrun
from launcher.contract.facts import Gpu, Memory, Port, Python
from launcher.contract.probes import Reach
from launcher.diagnose.bridge import why_no_gate
from launcher.ops.launch.bridge import asks_only_for_nccl
from launcher.plan import bridge
from tests.support.sites import site

PINNED = {"ports": {"bridge": Port(29400)}}


def config(collectives="auto", **settings):
    return Config(Path("."), (), Job("job", collectives=collectives), **settings)


def reaches(sites, passes):
    return {
        name: [
            Reach(dial, "ok", address=dial.address, arrived=dial.address, source=f"10.0.0.{'_abcd'.index(name)}")
            if passes(dial)
            else Reach(dial, "connect", "timed out")
            for dial in dials
        ]
        for name, dials in bridge.plan_dials(sites).items()
    }


def islands(bridging):
    return ["".join(each.name for each in island) for island in bridging.islands]


@pytest.mark.parametrize(
    ("settings", "needs", "applies"),
    [
        (config(), ("torch",), True),
        (config(), None, True),
        (config(), ("mlx",), False),
        (config("bridge"), (), True),
        (config("native"), ("torch",), False),
        (config(torchrun=Torchrun()), ("torch",), False),
        (config(serve=Serve("model")), ("torch",), False),
    ],
)
def test_the_bridge_is_only_for_torch_jobs_that_ddpctl_starts_itself(settings, needs, applies):
    assert bridge.applies(settings, [site("a", 1)], {"a": needs}) is applies


@pytest.mark.parametrize(
    ("families", "uses_mps", "reason"),
    [
        (("linux", "linux"), True, None),
        (("darwin", "darwin"), False, None),
        (("darwin", "darwin"), True, "the script names MPS, whose tensors Gloo does not take"),
        (("darwin", "windows"), False, "ranks are on macOS and Windows"),
    ],
)
def test_a_job_that_works_natively_is_left_alone(families, uses_mps, reason):
    sites = [site(name, 1, family) for name, family in zip("ab", families, strict=True)]
    assert bridge.certain_reason(config(), sites, uses_mps=uses_mps) == reason


def test_a_command_with_a_rendezvous_of_its_own_is_not_bridged():
    plain = site("a", 1)
    host = replace(plain.host, program=Program(command=("torchrun", "train.py"), launcher="bare"))
    assert not bridge.applies(config(), [replace(plain, host=host)], {"a": None})


@pytest.mark.parametrize(
    ("script", "args", "only"),
    [
        ("dist.init_process_group('nccl')", (), True),
        ('init_process_group(\n    backend="nccl", rank=rank)', (), True),
        ('init_process_group("nccl" if cuda else "gloo")', (), False),
        ('init_process_group()\nif get_backend() == "nccl": pass', (), False),
        ('init_process_group(backend or "gloo")', ("--backend=nccl",), True),
        ('init_process_group("nccl")', ("--backend", "gloo"), False),
    ],
)
def test_windows_gets_the_bridge_for_a_script_that_has_only_nccl(tmp_path, script, args, only):
    (tmp_path / "train.py").write_text(script)
    assert asks_only_for_nccl(Program("train.py", args=args), tmp_path) is only
    reason = bridge.certain_reason(config(), [site("a", 1, "windows")], uses_mps=False, needs_nccl=only)
    assert reason == ("the script names NCCL, which Windows lacks" if only else None)


def test_an_island_has_one_system_one_kind_of_device_and_open_ports():
    gpu = {"gpus": (Gpu(0, "card", Memory(1, 1)),)}
    sites = [site("a", 1), site("b", 2, "darwin"), site("c", 3), site("d", 4, facts=gpu)]
    found = reaches(sites, lambda dial: True)
    assert islands(bridge.lay_out(config(), "", sites, found)) == ["ac", "b", "d"]
    assert islands(bridge.lay_out(config("bridge"), "", sites, found)) == ["a", "b", "c", "d"]


def test_a_host_that_cannot_be_dialled_gets_no_gate_and_is_an_island():
    sites = [site(name, number, facts=PINNED) for number, name in enumerate("abc", 1)]
    bridging = bridge.lay_out(config(), "", sites, reaches(sites, lambda dial: dial.host != "a"))
    assert {name: str(gate) for name, gate in bridging.gates.items()} == {"b": "10.0.0.2:29400", "c": "10.0.0.3:29400"}
    assert islands(bridging) == ["a", "bc"] and bridging.network["a"].address == "10.0.0.1"
    assert "a cannot be dialled" in bridge.describe(bridging)


def test_without_a_host_that_all_can_dial_each_closed_port_is_named():
    sites = [site("a", 1, facts=PINNED), site("b", 2, facts=PINNED)]
    found = reaches(sites, lambda dial: False)
    assert bridge.lay_out(config(), "", sites, found) is None
    first, _ = why_no_gate(sites, found)
    assert first.hosts == ("a",) and "b cannot reach bridge_port 29400 here (10.0.0.1: timed out)" in first.message


@pytest.mark.parametrize(
    ("version", "fits"), [("2.6.0", False), ("2.7.0+cpu", True), ("2.14.1", True), ("3.0.0a0", False)]
)
def test_a_torch_outside_the_tested_range_is_named(version, fits):
    host = site("a", 1, facts={"python": Python("python", "3.12", {"torch": version})})
    expected = [] if fits else [f"a: the bridge needs torch 2.7 to 2.14, and this is {version}"]
    assert list(map(str, bridge.obstacles([host], 2))) == expected


def test_too_many_ranks_are_refused():
    assert "at most 64 ranks" in bridge.obstacles([site("a", 1)], 65)[0].message
