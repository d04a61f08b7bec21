import os
import random
import time

import pytest

from launcher import Cluster, ConfigError, Finding, Progress, Refused
from launcher.contract.blocks import BLOCK
from tests.support.lab import USER_ID

DATA = random.Random(0).randbytes(6 * BLOCK + 5)


@pytest.fixture
def local(tmp_path):
    """Three local hosts with workdirs of their own, and a dataset."""
    tables = "".join(f'[hosts.{name}]\nssh = "local"\nworkdir = "../{name}"\n' for name in "abc")
    (tmp_path / "project/data/deep").mkdir(parents=True)
    (tmp_path / "project/hosts.toml").write_text(tables)
    for name, content in {"big": DATA, "deep/small": b"small", "empty": b""}.items():
        (tmp_path / "project/data" / name).write_bytes(content)
    events = []
    with Cluster(tmp_path / "project/hosts.toml", on_event=events.append) as cluster:
        cluster.events, cluster.data = events, tmp_path / "project/data"
        yield cluster


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_data_leaves_once_and_then_only_changed_blocks_travel(local, tmp_path):
    first = local.push(local.data)
    assert "6.3 MB left this machine" in str(local.events)
    (local.data / "big").write_bytes(DATA[: 2 * BLOCK] + b"!" + DATA[2 * BLOCK + 1 :])
    (tmp_path / "c/data/deep/small").unlink()

    second, third = local.push(local.data), local.push(local.data)

    assert [(each.changed, each.bytes) for each in first] == [(3, len(DATA) + 5)] * 3
    assert [(each.changed, each.bytes) for each in second] == [(1, BLOCK), (1, BLOCK), (2, BLOCK + 5)]
    assert [each.changed for each in third] == [0, 0, 0]
    for name in "abc":
        assert os.listdir(tmp_path / name) == ["data"]
        assert tree(tmp_path / name / "data") == tree(local.data)


def test_a_push_that_was_cut_off_leaves_no_torn_file_and_goes_on_from_there(local, tmp_path, monkeypatch):
    from launcher.remote import transfer

    def send_half(agent, batch, places, on_sent, real=transfer.send_blocks):
        real(agent, batch, places[:3], on_sent)
        raise Refused(Finding("cut off"))

    with monkeypatch.context() as patch, pytest.raises(Refused, match="cut off"):
        patch.setattr("launcher.ops.hosts.relay.send_blocks", send_half)
        local.push(local.data / "big")
    assert not (tmp_path / "a/data/big").exists()

    assert local.push(local.data / "big")[0].bytes == len(DATA) - 3 * BLOCK
    assert (tmp_path / "a/data/big").read_bytes() == DATA


def test_a_hosts_newer_file_is_set_aside(local, tmp_path):
    local.push(local.data)
    (tmp_path / "b/data/deep/small").write_text("the host's own")

    local.push(local.data)

    (warning,) = [event for event in local.events if isinstance(event, Finding)]
    assert warning.hosts == ("b",)
    assert list(tree(tmp_path / "b/.ddpctl/replaced").values()) == [b"the host's own"]


def test_hosts_that_share_the_folder_get_one_copy(local, tmp_path):
    pushed = local.push(local.data, to=str(tmp_path / "common"))

    assert sorted(each.bytes for each in pushed) == [0, 0, len(DATA) + 5]
    assert tree(tmp_path / "common") == {f"data/{name}": data for name, data in tree(local.data).items()}
    assert [event for event in local.events if isinstance(event, Progress)][-1].done == len(DATA) + 5


def test_a_path_that_is_not_there_is_refused(local):
    with pytest.raises(ConfigError, match="there is no"):
        local.push(local.data / "absent")


def test_hosts_pass_data_on_over_their_network(cluster):
    project = cluster.project({"big": DATA, "hosts.toml": cluster.hosts_file()})

    result = cluster.ddpctl("push", "big", "--to", "~/sets", cwd=project, check=True)

    assert "6.3 MB left this machine" in result.stderr
    assert all((cluster.home(host) / "sets/big").read_bytes() == DATA for host in cluster.hosts)


def test_a_full_disk_is_refused_with_the_numbers_before_anything_is_sent(cluster):
    project = cluster.project({"big": DATA, "hosts.toml": cluster.hosts_file()})
    cluster.on(2, f"mkdir /tmp/small; mount -t tmpfs -o size=4m,uid={USER_ID} tmpfs /tmp/small", root=True)

    result = cluster.ddpctl("push", "big", "--to", "/tmp/small", cwd=project)

    assert result.returncode == 3
    assert "node2: the disk is full: /tmp/small needs 6.3 MB more, and 4.2 MB is free" in result.stderr
    assert cluster.on(1, "test -e /tmp/small/big", check=False).returncode == 1


def test_a_command_outlasts_a_stall_that_is_shorter_than_peer_timeout(cluster):
    from launcher.remote.agent import SILENCE
    from tests.support.waiting import wait_until

    lab, project = cluster.lab, cluster.project({"hosts.toml": cluster.hosts_file(hosts=["node1"])})
    script = "touch ~/began; until test -e ~/go; do sleep 0.1; done; echo done"
    with cluster.popen("exec", "--", "sh", "-c", script, cwd=project) as command:
        wait_until((cluster.home(1) / "began").exists, "the command")
        lab.cut(1)
        time.sleep(SILENCE + 2)  # the stall itself
        lab.heal(1)
        (cluster.home(1) / "go").touch()
        out, err = command.communicate(timeout=120)

    assert (command.returncode, "done" in out) == (0, True), err
