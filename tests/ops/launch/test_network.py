"""Choosing among networks. Those that differ in kind each carry a real Gloo job."""

import pytest

from tests.support.needs import need_program
from tests.support.setups import firewall, gloo_project, plain_project, summed_over, throttle

SLOW = "4mbit"  # far below what even a loaded machine moves over a link that is left alone


def planned(cluster, project):
    result = cluster.ddpctl("plan", "--json", cwd=project, check=True)
    return [host["interface"] for host in result.json()["hosts"]], result.stderr


@pytest.fixture
def two_links(make_cluster):
    return make_cluster(2, fast_link=True)


def test_the_faster_link_is_taken_and_named_while_ssh_uses_the_slower(two_links):
    throttle(two_links, "eth0", SLOW)
    result, master, interfaces = summed_over(two_links, gloo_project(two_links))
    assert (master, interfaces) == ("192.168.5.1", ["bridge0", "bridge0"])
    assert "network: taking bridge0 (192.168.5.1, " in result.stderr
    assert " over eth0 (10.77.0.1, " in result.stderr


def test_the_choice_is_remembered_until_an_address_changes(two_links):
    project = plain_project(two_links)
    throttle(two_links, "eth0", SLOW)
    assert planned(two_links, project)[0] == ["bridge0", "bridge0"]
    for host in two_links.hosts:
        two_links.on(host, "tc qdisc del dev eth0 root", root=True)
    throttle(two_links, "bridge0", SLOW)
    assert planned(two_links, project) == (["bridge0", "bridge0"], "")

    two_links.on(2, "ip addr del 192.168.5.2/24 dev bridge0; ip addr add 192.168.5.9/24 dev bridge0", root=True)
    interfaces, said = planned(two_links, project)
    assert interfaces == ["eth0", "eth0"]
    assert "network: taking eth0" in said


def test_a_remembered_network_that_has_broken_gives_way_with_a_warning(two_links):
    project = plain_project(two_links)
    throttle(two_links, "eth0", SLOW)
    planned(two_links, project)
    firewall(two_links, 2, "iif bridge0 drop")
    interfaces, said = planned(two_links, project)
    assert interfaces == ["eth0", "eth0"]
    assert "warning: node1: the network that was fastest, where it is 192.168.5.1, no longer joins" in said


def test_a_network_whose_master_port_is_closed_gives_way_to_one_that_works(two_links):
    throttle(two_links, "eth0", SLOW)
    firewall(two_links, 1, "iif bridge0 tcp dport 29501 drop")
    assert planned(two_links, plain_project(two_links))[0] == ["eth0", "eth0"]


@pytest.fixture(scope="module")
def slow_bridge(make_cluster):
    cluster = make_cluster(2, fast_link=True)
    throttle(cluster, "bridge0", SLOW)
    return cluster


@pytest.mark.parametrize(
    "settings",
    [
        {"rest": 'network = "bridge0"'},
        {"rest": 'network = "192.168.5.0/24"'},
        {"hosts": '[hosts.node1]\naddress = "192.168.5.1"\n[hosts.node2]'},
        {"hosts": '[hosts.node1]\n[hosts.node2]\nnetwork = "bridge0"'},
    ],
    ids=["interface", "subnet", "first host's address", "another host's network"],
)
def test_network_and_address_override_the_faster_link(slow_bridge, settings):
    assert planned(slow_bridge, plain_project(slow_bridge, **settings)) == (["bridge0", "bridge0"], "")


def test_a_network_that_a_host_lacks_is_refused_with_those_it_has(slow_bridge):
    result = slow_bridge.ddpctl("run", cwd=plain_project(slow_bridge, 'network = "ib0"'))
    assert result.returncode == 3
    assert "node1: network = ib0 matches nothing" in result.stderr
    assert "bridge0 (192.168.5.1)" in result.stderr


def test_a_link_with_only_link_local_addresses_carries_a_job(two_links):
    for number in (1, 2):
        two_links.on(number, f"ip -4 addr flush dev bridge0; ip addr add 169.254.{number}.7/16 dev bridge0", root=True)
    throttle(two_links, "eth0", SLOW)
    assert summed_over(two_links, gloo_project(two_links))[1:] == ("169.254.1.7", ["bridge0", "bridge0"])


def test_hosts_with_only_ipv6_link_local_addresses_in_common_are_refused(two_links):
    for number in (1, 2):
        two_links.on(number, "ip -4 addr flush dev bridge0", root=True)
    result = two_links.ddpctl("run", cwd=plain_project(two_links, 'network = "bridge0"'))
    assert result.returncode == 3
    assert "bridge0 has only an IPv6 link-local address" in result.stderr


def test_hosts_with_only_ipv6_carry_a_job(make_cluster):
    cluster = make_cluster(3)
    cluster.run("ip", "addr", "add", "fd77::fe/64", "dev", "eth0", "nodad", check=True)
    settings = cluster.controller_home / ".ssh/config"
    for number in (1, 2, 3):
        only_ipv6 = f"ip link del docker0; ip -4 addr flush dev eth0; ip addr add fd77::{number}/64 dev eth0 nodad"
        cluster.on(number, only_ipv6, root=True)
        alias = f"Host node{number}\n  HostName fd77::{number}\n  HostKeyAlias {cluster.address(number)}\n"
        settings.write_text(alias + settings.read_text())
    result, master, interfaces = summed_over(cluster, gloo_project(cluster))
    assert (master, interfaces) == ("fd77::1", ["eth0"] * 3)
    assert "warning" not in result.stderr


@pytest.fixture
def wireguard(make_cluster):
    """Between the hosts, the LAN lets through only the tunnel's own packets."""
    need_program("wireguard-go")
    need_program("wg")
    cluster = make_cluster(2)
    keys = {
        n: cluster.on(n, "umask 77; wg genkey | tee /run/key | wg pubkey", root=True).stdout.strip() for n in (1, 2)
    }
    for own, peer in ((1, 2), (2, 1)):
        firewall(cluster, own, "udp dport 51820 accept", "iif eth0 drop")
        script = f"""set -e
            wireguard-go wg0 >/dev/null 2>&1 </dev/null
            wg set wg0 private-key /run/key listen-port 51820 \
                peer {keys[peer]} endpoint {cluster.address(peer)}:51820 allowed-ips 10.9.0.{peer}/32
            ip addr add 10.9.0.{own}/24 dev wg0
            ip link set wg0 up"""
        cluster.on(own, script, root=True)
    yield cluster
    for host in cluster.hosts:
        cluster.on(host, "ip link del wg0", root=True)  # which ends wireguard-go


def test_a_wireguard_tunnel_that_is_the_only_path_carries_a_job(wireguard):
    assert summed_over(wireguard, gloo_project(wireguard))[1:] == ("10.9.0.1", ["wg0", "wg0"])


def test_gloo_uses_the_proved_address_although_it_is_not_its_interfaces_first(two_links):
    for number in (1, 2):
        two_links.on(number, f"ip addr add 192.168.6.{number}/24 dev bridge0", root=True)
        firewall(two_links, number, "ip daddr 192.168.5.0/24 drop")
    project = gloo_project(two_links, 'network = "192.168.6.0/24"')
    assert summed_over(two_links, project)[1:] == ("192.168.6.1", ["bridge0", "bridge0"])
