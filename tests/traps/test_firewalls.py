"""Firewalls, NAT and MTU: faults that would otherwise be a silent wait of half an hour."""

from tests.support.setups import doctor, errors, finding, firewall, measured, plain_project


def test_a_firewall_with_only_ssh_and_the_master_port_open_is_named_by_pair_and_direction(make_cluster):
    cluster = make_cluster(2)
    firewall(cluster, 1, "tcp dport { 22, 29501 } accept", "iif eth0 drop")
    project = plain_project(cluster)
    report = doctor(cluster, project)
    (found,) = errors(report)
    assert found["hosts"] == ["node2"]
    assert "reaches port 29501 on node1, but not a random port" in found["message"]
    assert "sudo ufw allow proto tcp from 10.77.0.0/24" in found["remedy"]
    assert "bridge_port" not in found["remedy"]  # the bridge carries only torch
    paths = {(path["from"], path["to"]): path["ok"] for path in measured(report, "paths")["value"]}
    assert paths == {("node1", "node2"): True, ("node2", "node1"): False}
    assert measured(report, "detached process")["detail"] == "outlived its session on each host"

    refused = cluster.ddpctl("start", cwd=project)
    assert (refused.returncode, refused.stdout) == (3, "")
    assert f"node2: {found['message']}" in refused.stderr


def test_a_closed_master_port_is_an_error_on_the_first_host_and_a_warning_on_another(make_cluster):
    cluster = make_cluster(2)
    for host in cluster.hosts:
        firewall(cluster, host, "tcp dport 29501 reject with tcp reset")
    project = plain_project(cluster)
    report = doctor(cluster, project)
    assert finding(report, "the master port, 29501, on node1")["severity"] == "error"
    assert finding(report, "the master port, 29501, on node2")["severity"] == "warning"
    assert "cannot reach the master port" in cluster.ddpctl("start", cwd=project).stderr


def test_doctor_finds_a_blocked_pair_that_are_not_neighbours(make_cluster):
    cluster = make_cluster(4)
    firewall(cluster, 2, f"ip saddr {cluster.address(4)} drop")
    (found,) = errors(doctor(cluster, plain_project(cluster)))
    assert found["hosts"] == ["node4"]
    assert found["message"].startswith("cannot reach node2 on a random port")


def test_large_packets_that_vanish_are_named(make_cluster):
    cluster = make_cluster(2)
    cluster.on(
        2, "nft 'add table ip small; add chain ip small input { type filter hook input priority -1; }'", root=True
    )
    cluster.on(2, f"nft add rule ip small input ip saddr {cluster.address(1)} meta length gt 1400 drop", root=True)
    report = doctor(cluster, plain_project(cluster))
    for source, target in (cluster.hosts, cluster.hosts[::-1]):
        found = finding(report, f"small packets reach {target}, but large ones vanish")
        assert found["hosts"] == [source]
        assert "sudo ip link set dev eth0 mtu 1280" in found["remedy"]


def test_a_host_behind_a_forwarded_ssh_port_is_named(make_cluster):
    cluster = make_cluster(3, fast_link=True)
    router = """set -e
        echo 1 > /proc/sys/net/ipv4/ip_forward
        nft 'add table ip nat
             add chain ip nat in { type nat hook prerouting priority -100; }
             add chain ip nat out { type nat hook postrouting priority 100; }
             add rule ip nat in tcp dport 2222 dnat to 192.168.5.2:22
             add rule ip nat out oif eth0 masquerade'"""
    cluster.on(3, router, root=True)
    cluster.on(2, "ip link del eth0; ip route add default via 192.168.5.3", root=True)
    cluster.on(1, "ip link del bridge0", root=True)
    settings = cluster.controller_home / ".ssh/config"
    forwarded = f"Host node2\n  HostName {cluster.address(3)}\n  Port 2222\n  HostKeyAlias {cluster.address(2)}\n"
    settings.write_text(forwarded + settings.read_text())
    (found,) = errors(doctor(cluster, plain_project(cluster, hosts='hosts = ["node1", "node2"]')))
    assert found["hosts"] == ["node1"]
    assert "cannot reach node2, whose addresses may be private to it (192.168.5.2: " in found["message"]
    assert "WireGuard" in found["remedy"]
