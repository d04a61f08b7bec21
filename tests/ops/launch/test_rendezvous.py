"""Each of torchrun's rendezvous on hosts whose names resolve to loopback or to nothing."""

import contextlib
import subprocess
import sys

import pytest

from tests.support.needs import need_module, need_program
from tests.support.torchrun import ALL_REDUCE, SAY_RANK, assert_nothing_left, project, said
from tests.support.waiting import wait_until

need_module("torch")
TWO = {"node1": "", "node2": ""}


def need_etcd():
    need_module("etcd")
    return need_program("etcd")


@contextlib.contextmanager
def running(cluster, host, *argv, ready, root=False):
    """A program of the user's own on a host, once the shell command `ready` succeeds there."""
    before = set(cluster.processes(host))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(cluster.command_on(host, *argv, root=root), **quiet):
        try:
            wait_until(lambda: cluster.on(host, ready, root=root, check=False).returncode == 0, argv[0])
            yield
        finally:
            for process in set(cluster.processes(host)) - before:
                if argv[0] in process.command and not process.command.startswith("nsenter"):
                    process.kill()


def own_etcd(cluster, port, v2):
    url, peers = f"http://{cluster.lab.lan(3)}:{port}", f"http://127.0.0.1:{port + 1}"
    argv = (need_etcd(), f"--data-dir=/tmp/etcd{port}", f"--enable-v2={v2}", f"--listen-peer-urls={peers}")
    urls = (f"--listen-client-urls={url}", f"--advertise-client-urls={url}")
    ask = f"{cluster.python} -c \"import urllib.request as u; u.urlopen('{url}/version', timeout=5)\""
    return running(cluster, "node3", *argv, *urls, ready=ask)


@pytest.mark.parametrize("rendezvous", ["static", "c10d", "etcd", "etcd-v2"])
def test_ranks_meet_and_keep_the_order_of_the_file(cluster, rendezvous):
    if rendezvous.startswith("etcd"):
        need_etcd()
    # torchrun alone would put the lower address first.
    folder = project(
        cluster, {"node2": "", "node1": "procs = 2"}, ALL_REDUCE, f'[torchrun]\nrendezvous = "{rendezvous}"'
    )
    result = cluster.ddpctl("run", cwd=folder, check=True)

    places = [("node1", 1), ("node1", 2), ("node2", 0)]
    assert [(host, rank) for host, rank, _ in said(result, f"sum 6 over .* at {cluster.address('node2')}$")] == places
    assert_nothing_left(cluster)
    assert not list(cluster.home("node2").glob(".ddpctl/jobs/*/*/runs/*/etcd"))


def test_c10d_runs_over_wireguard_between_hosts_that_also_have_eth0(make_cluster):
    wireguard, wg = need_program("wireguard-go"), need_program("wg")
    cluster = make_cluster(2)
    lab = cluster.lab
    keys = {n: cluster.on(n, f"umask 077; {wg} genkey | tee /run/key | {wg} pubkey", root=True).stdout for n in (1, 2)}
    with contextlib.ExitStack() as tunnels:
        for own, peer in ((1, 2), (2, 1)):
            tunnels.enter_context(running(cluster, own, wireguard, "-f", "wg0", ready=f"{wg} show wg0", root=True))
            # As between containers, eth0 carries the tunnel and the controller's ssh, and no TCP between hosts.
            setup = f"""set -e
                {wg} set wg0 listen-port 51820 private-key /run/key \
                    peer {keys[peer].strip()} endpoint {lab.lan(peer)}:51820 allowed-ips 10.99.0.{peer}
                ip addr add 10.99.0.{own}/24 dev wg0
                ip link set wg0 up
                {need_program("nft")} 'table inet t {{ chain c {{ type filter hook input priority 0;
                    ip saddr {lab.lan(peer)} ip protocol tcp drop; }}; }}'
            """
            cluster.on(own, setup, root=True)
        result = cluster.ddpctl("run", cwd=project(cluster, TWO, ALL_REDUCE, "[torchrun]"), check=True)

    assert [text for *_, text in said(result, "sum")] == ["sum 3 over wg0 at 10.99.0.1"] * 2


def test_an_endpoint_is_used_and_left_running_for_the_next_run(cluster):
    settings = f'[torchrun]\nrendezvous = "etcd-v2"\nendpoint = "{cluster.address("node3")}:2379"'
    folder = project(cluster, {"node1": ""}, SAY_RANK, settings)
    with own_etcd(cluster, 2379, "true"):
        # The first run closes its rendezvous for good, so the second needs an id of its own.
        results = [cluster.ddpctl("run", cwd=folder, check=True) for _ in range(2)]
        services = cluster.ddpctl("plan", "--json", cwd=folder, check=True).json()["services"]

    assert [said(result) for result in results] == [[("node1", 0, "rank 0 of 1")]] * 2
    assert [service["name"] for service in services] == ["torchrun"]


def assert_refused(cluster, folder, *texts):
    result = cluster.ddpctl("run", cwd=folder)
    assert result.returncode == 3 and all(text in result.stderr for text in texts), result
    assert cluster.ddpctl("status", "--json", cwd=folder).json()["state"] == "none"


def test_an_endpoint_without_the_v2_api_is_named_before_launch(cluster):
    settings = f'[torchrun]\nrendezvous = "etcd"\nendpoint = "{cluster.address("node3")}:2479"'
    with own_etcd(cluster, 2479, "false"):
        assert_refused(cluster, project(cluster, TWO, "", settings), "no v2 API", "--enable-v2", "launch directly")


def test_an_endpoint_that_is_down_is_named_before_launch(cluster):
    endpoint = f"{cluster.lab.lan(3)}:2579"
    folder = project(cluster, TWO, "", f'[torchrun]\nendpoint = "{endpoint}"')
    assert_refused(cluster, folder, f"cannot reach the rendezvous at {endpoint}", "node1", "node2")


def test_an_etcd_program_without_the_v2_api_is_named_before_launch(cluster):
    # Debian's etcd, less the option that 3.6 removed.
    script = f'#!/bin/sh\n{need_etcd()} "$@" 2>&1 | grep -v enable-v2\n'
    cluster.on("node2", "mkdir -p .venv/bin; cat > .venv/bin/etcd; chmod +x .venv/bin/etcd", input=script)
    folder = project(cluster, {"node2": "", "node1": ""}, "", '[torchrun]\nrendezvous = "etcd-v2"')
    try:
        assert_refused(cluster, folder, "node2", "etcd has no v2 API", "launch directly")
    finally:
        cluster.on("node2", "rm -r .venv")


def test_a_missing_python_etcd_is_named_before_launch(cluster):
    packages = f"bare/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
    cluster.on("node1", f"{cluster.python} -m venv --without-pip bare && mkdir {packages}/torch-2.13.0.dist-info")
    folder = project(cluster, {"node1": ""}, "", '[torchrun]\nrendezvous = "etcd"', python="~/bare/bin/python")
    assert_refused(cluster, folder, "node1", "has no python-etcd", "pip install python-etcd", "launch directly")
