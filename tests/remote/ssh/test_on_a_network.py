"""What loopback cannot show."""

import json
import sys

import pytest

DIAL = """
import json, os, sys
from concurrent.futures import ThreadPoolExecutor
from launcher.contract.errors import Unreachable
from launcher.remote.ssh import Dialer

def dial(target):
    try:
        channel = dialer.open(target, target, "hostname; cat")
    except Unreachable as error:
        return error.findings[0].message
    channels.append(channel)
    return channel.read().decode().strip()

dialer, channels, targets = Dialer(None), [], sys.argv[1:]
before = len(os.listdir("/proc/self/fd"))
results = list(ThreadPoolExecutor(len(targets)).map(dial, targets))
print(json.dumps({"results": results, "descriptors": len(os.listdir("/proc/self/fd")) - before}))
dialer.close()
"""


@pytest.fixture(scope="module")
def network(cluster):
    assert cluster.lab
    with open(cluster.controller_home / ".ssh/config", "a") as config:
        for number in (1, 2, 3):
            config.write(f"Host *by-ssh{number}\nHostName {cluster.address(number)}\nUser user{number}\n")
        config.write("Host *by-ssh* nowhere2\nCompression yes\nKexAlgorithms curve25519-sha256\n")
    return cluster


def dial(cluster, *targets):
    done = cluster.run(sys.executable, "-c", DIAL, *targets, check=True)
    assert done.stderr == ""
    return json.loads(done.stdout)


def test_each_host_costs_one_descriptor(network):
    report = dial(network, "node1", "node2", "node3", "by-ssh1", "by-ssh2", "by-ssh3")
    assert report == {"results": ["node1", "node2", "node3"] * 2, "descriptors": 6}


def test_a_name_that_does_not_resolve(network):
    with open(network.controller_home / ".ssh/known_hosts", "a") as known:
        known.write(f"nowhere1 {(network.lab.state / 'host_key.pub').read_text()}")
    assert dial(network, "nowhere1", "nowhere2")["results"] == [f"the name nowhere{n} does not resolve" for n in (1, 2)]


def test_an_ipv6_address_with_a_port(network):
    network.run("ip", "addr", "add", "fd77::254/64", "dev", "eth0", "nodad", check=True)
    network.on("node1", "ip addr add fd77::1/64 dev eth0 nodad", root=True)
    with open(network.controller_home / ".ssh/known_hosts", "a") as known:
        known.write(f"fd77::1 {(network.lab.state / 'host_key.pub').read_text()}")
    assert dial(network, "user1@[fd77::1]:22")["results"] == ["node1"]


def test_a_host_whose_packets_vanish_is_given_up_and_holds_up_no_other(network):
    rules = "table ip t { chain c { type filter hook input priority 0; policy drop; }; }"
    network.on("node2", "nft -f -", input=rules, root=True)
    try:
        results = dial(network, "node1", "node2", "by-ssh2")["results"]
    finally:
        network.on("node2", "nft delete table ip t", root=True)
    assert results == ["node1", *["no answer from 10.77.0.2 port 22 within 7 s"] * 2]
