"""A host's name resolves to loopback, to nothing, or to another IP family."""

from tests.support.setups import doctor, errors, finding, firewall, gloo_project, plain_project, summed_over


def test_a_gloo_job_works_whatever_the_hosts_names_resolve_to(make_cluster):
    cluster = make_cluster(3)
    cluster.on(2, "echo 127.0.0.1 localhost > /etc/hosts", root=True)
    cluster.on(3, "ip addr add fd00::3/64 dev docker0 nodad; echo fd00::3 node3 > /etc/hosts", root=True)
    resolved = [cluster.on(name, f"getent hosts {name}", check=False).stdout.split()[:1] for name in cluster.hosts]
    assert resolved == [["127.0.1.1"], [], ["fd00::3"]]
    assert summed_over(cluster, gloo_project(cluster))[1:] == (cluster.address(1), ["eth0"] * 3)


def test_a_resolver_that_drops_packets_is_named(make_cluster):
    cluster = make_cluster(2)
    firewall(cluster, 2, "udp dport 53 drop")
    report = doctor(cluster, plain_project(cluster))
    assert finding(report, "resolver does not answer")["hosts"] == ["node2"]
    assert errors(report) == []
