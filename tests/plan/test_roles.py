import pytest

from launcher.plan import roles
from tests.support.planning import configure

HOSTS = '[hosts.a]\n[hosts.desk]\nprocs = 0\n[hosts.b]\n[hosts.spare]\nprocs = 0\n[job]\nname = "j"\n'


@pytest.mark.parametrize(
    ("settings", "members"),
    [
        ("", ["a", "b"]),
        ('[torchrun]\nrendezvous = "static"', ["a", "b"]),
        ('[torchrun]\nendpoint = "192.0.2.9:29400"', ["a", "b"]),
        ("[torchrun]", ["desk", "a", "b"]),
        ('[torchrun]\nrendezvous = "etcd"', ["desk", "a", "b"]),
    ],
)
def test_a_coordinator_takes_part_only_if_it_has_a_rendezvous_to_hold(tmp_path, settings, members):
    assert [host.name for host in roles.members(configure(tmp_path, HOSTS + settings))] == members


def test_each_port_is_asked_of_the_host_that_will_listen_on_it(tmp_path):
    config = configure(tmp_path, f'{HOSTS}master_port = 1234\n[api]\nport = 8000\n[torchrun]\nrendezvous = "etcd-v2"')
    assert {host.name: roles.ports(config, host) for host in roles.members(config)} == {
        "desk": ({"rendezvous": 29400, "etcd_peer": 29450}, ()),
        "a": ({"master": 1234, "api": 8000}, ("master", "api")),
        "b": ({}, ()),
    }


def test_without_a_coordinator_the_first_host_holds_the_rendezvous(tmp_path):
    config = configure(tmp_path, 'hosts = ["a", "b"]\n[torchrun]')
    assert roles.ports(config, config.hosts[0]) == ({"master": 29501, "rendezvous": 29400}, ())


def test_a_local_host_works_in_the_project_and_a_remote_one_in_its_home(tmp_path):
    text = '[hosts.a]\n[hosts.local]\n[hosts.near]\nssh = "local"\nworkdir = "copy"\n[job]\nname = "j"'
    config = configure(tmp_path, text)
    found = [roles.workdir(config, host) for host in config.hosts]
    assert found == ["~/ddpctl/j", str(config.project), str(config.project / "copy")]
