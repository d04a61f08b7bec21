"""The wrong interface, or the wrong route."""

import pytest

from tests.support.setups import doctor, errors, finding, gloo_project, measured, plain_project, summed_over, throttle


def test_bridges_a_vpn_and_a_dead_first_card_are_passed_over(make_cluster):
    cluster = make_cluster(3)
    for number in (1, 2, 3):
        script = f"""set -e
            ip link add virbr0 up type bridge; ip addr add 192.168.122.1/24 dev virbr0
            ip link add br-1a2b up type bridge; ip addr add 172.18.0.{number}/16 dev br-1a2b
            ip tuntap add tun0 mode tun; ip addr add 100.64.0.{number}/10 dev tun0; ip link set tun0 up
            ip link add eno1 up type bridge; ip addr add 10.0.0.{number}/24 dev eno1"""
        cluster.on(number, script, root=True)
    assert summed_over(cluster, gloo_project(cluster))[1:] == (cluster.address(1), ["eth0"] * 3)


def test_an_address_at_which_another_machine_answers_does_not_count(make_cluster):
    cluster = make_cluster(3, fast_link=True)
    # node1 believes that it has 192.168.5.1, but its cable is out and node3 passes that address on to itself.
    cluster.on(1, "ip link del bridge0; ip link add bridge0 up type bridge", root=True)
    cluster.on(1, "ip addr add 192.168.5.1/24 dev bridge0", root=True)
    cluster.on(3, "ip addr add 192.168.5.1/24 dev bridge0", root=True)
    project = plain_project(cluster, hosts='hosts = ["node1", "node2"]')
    assert cluster.ddpctl("plan", "--json", cwd=project).json()["master"]["address"] == cluster.address(1)


def test_the_faster_link_may_have_another_name_on_each_host(make_cluster):
    cluster = make_cluster(2, fast_link=True)
    cluster.on(2, "ip link set bridge0 down; ip link set bridge0 name enp5s0 up", root=True)
    throttle(cluster, "eth0", "4mbit")
    assert summed_over(cluster, gloo_project(cluster))[1:] == ("192.168.5.1", ["bridge0", "enp5s0"])


@pytest.mark.parametrize("value", ["en0", "^lo"])
def test_a_gloo_interface_that_is_not_there_is_named_with_the_real_ones(cluster, value):
    project = plain_project(cluster, f'env = {{ GLOO_SOCKET_IFNAME = "{value}" }}', hosts='hosts = ["node1"]')
    found = finding(doctor(cluster, project), f"GLOO_SOCKET_IFNAME={value} names no interface")
    assert f"eth0 ({cluster.address(1)})" in found["remedy"]
    assert cluster.ddpctl("run", cwd=project).returncode == 3


def test_two_cards_in_one_subnet_are_named(make_cluster):
    cluster = make_cluster(2, fast_link=True)
    cluster.on(2, "ip link add eth1 up type bridge; ip addr add 192.168.5.22/24 dev eth1", root=True)
    cluster.on(2, "ip route replace 192.168.5.0/24 dev eth1", root=True)
    report = doctor(cluster, plain_project(cluster))
    assert finding(report, "bridge0 and eth1 are in one subnet")["hosts"] == ["node2"]
    assert errors(report) == []

    refused = cluster.ddpctl("run", cwd=plain_project(cluster, 'network = "bridge0"'))
    assert refused.returncode == 3
    assert "node2: cannot reach node1: bridge0 and eth1 are in one subnet" in refused.stderr
    assert "node1: cannot reach node2: there, bridge0 and eth1 are in one subnet" in refused.stderr


def test_link_local_packets_that_leave_by_the_other_card_are_named(make_cluster):
    cluster = make_cluster(2, fast_link=True)
    for number in (1, 2):
        cluster.on(number, f"ip -4 addr flush dev bridge0; ip addr add 169.254.{number}.7/16 dev bridge0", root=True)
    cluster.on(2, "ip route replace 169.254.0.0/16 dev eth0", root=True)
    report = doctor(cluster, plain_project(cluster))
    assert finding(report, "packets for the subnet of bridge0 leave by eth0")["hosts"] == ["node2"]
    assert measured(report, "network")["detail"].startswith("eth0: ")
