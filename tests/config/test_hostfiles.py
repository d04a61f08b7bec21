"""The samples are written to each launcher's documented format."""

import json

import pytest

from launcher.config.hostfiles import read_hostfile
from launcher.config.model import Host
from launcher.config.write import render
from launcher.contract.errors import ConfigError
from tests.support.needs import need_module


@pytest.fixture
def hosts_of(project):
    def read(text, encoding="utf-8"):
        (project / "hostfile").write_bytes(text.encode(encoding))
        return read_hostfile(project / "hostfile")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# DeepSpeed\r\ngpu1 slots=4\r\n\r\ngpu2\tSlots = 8  # new", [("gpu1", 4), ("gpu2", 8)]),
        ("a slots=2 max-slots=8\nb max_slots=4 username=ml port=2222", [("a", 2), ("ml@b:2222", 4)]),
        ("a:4\nb:2 binding=rr\nml@c:2222", [("a", 4), ("b", 2), ("ml@c:2222", None)]),
        ("localhost\ngpu[1-2]\nfd00::1", [("local", None), ("gpu1", None), ("gpu2", None), ("fd00::1", None)]),
        ('```json\n// Macs\n[{"ssh": "a"}]\n```\n', [("a", None)]),
        ("a\nb\nA\na", [("a", 3), ("b", None)]),
    ],
)
def test_each_format_gives_hosts_and_their_ranks(hosts_of, text, expected, encoding):
    assert [(host.ssh, host.procs) for host in hosts_of(text, encoding)] == expected


def test_a_ring_hostfile_keeps_its_addresses(hosts_of):
    text = json.dumps([{"ssh": "ml@m1", "ips": ["192.168.5.1", "192.168.6.1"]}, {"ssh": "m2", "ips": []}])
    assert hosts_of(text) == (Host("m1", "ml@m1", address="192.168.5.1"), Host("m2", "m2"))


def test_a_jaccl_hostfile_that_mlx_wrote_carries_over_to_a_hosts_file(hosts_of, loaded):
    need_module("mlx")
    from mlx._distributed_utils import common

    macs = [common.Host(0, "m1", ["10.0.0.1"], [None, "rdma_en2"]), common.Host(1, "m2", [], [["en3", "en4"], None])]
    written = common.Hostfile(macs, "jaccl-ring", ["MLX_METAL_FAST_SYNCH=1", "OPTS=a=b"]).to_json()
    env = {"MLX_METAL_FAST_SYNCH": "1", "OPTS": "a=b", "MLX_JACCL_RING": "1"}
    assert loaded(render(hosts_of(json.dumps(written)))).hosts == (
        Host("m1", "m1", address="10.0.0.1", env=env, rdma=("", "rdma_en2")),
        Host("m2", "m2", env=env, rdma=("en3,en4", "")),
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a\nb slots=many", "line 2: slots must be a whole number"),
        ("a slot=2", 'line 1: "slot=2" is not understood'),
        ("a:22", "port 22 or 22 ranks"),
        ("-a", "starts with a dash"),
        ("# nothing", "lists no hosts"),
        ("a[1-1000]\nb[1-1000]", "limit of 1024"),
        ('[\n{"ssh": \u201ca\u201d}]', "line 2: typographic quotes"),
        ('[{"ssh": "a"},\n]', "comma"),
        ('[{"ips": ["10.0.0.1"]}]', "host 1: ssh must be"),
        ('{"hosts": [{"ssh": "a"}], "envs": ["MLX_RANK=1"]}', "ddpctl sets MLX_RANK"),
    ],
)
def test_a_bad_hostfile_is_explained(hosts_of, text, said):
    with pytest.raises(ConfigError) as caught:
        hosts_of(text)
    assert said in str(caught.value)
