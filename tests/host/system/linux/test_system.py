import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.contract.facts import Memory
from launcher.host.system import current
from launcher.host.system.linux import netlink, procfs
from tests.support.needs import need_program, need_root

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

CHECKOUT = Path(__file__).parents[4]
SYSTEM = "import json, os, sys, time\nfrom launcher.host.system import TAG, current\nsystem = current()\n"
GIB = 2**30


def answer_of(code, *before):
    done = subprocess.run(
        [*before, sys.executable, "-c", SYSTEM + code], cwd=CHECKOUT, capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def in_own_network(setup):
    need_root()
    return need_program("unshare"), "--net", "sh", "-ec", f'{setup}\nPATH= exec "$@"', "sh"


def test_interfaces_have_all_their_addresses_with_no_tool_on_the_path():
    setup = """
        ip link set lo up
        ip link add name eth7 mtu 9000 up type veth peer name asleep
        ip addr add 10.9.0.1/24 dev eth7
        ip addr add 10.9.0.2/24 dev eth7
        ip addr add 10.8.0.1/16 dev eth7 label eth7:old
        ip addr add fd09::1/64 dev eth7 nodad
        ip addr add 10.7.0.1/24 dev asleep
        ip link add docker0 up type bridge
        ip addr add 172.17.0.1/16 dev docker0
        ip tuntap add vpn mode tun
        ip addr add 10.6.0.1 peer 10.6.0.2 dev vpn
        ip link set vpn up
    """
    rows = answer_of("print(json.dumps(system.interfaces()))", *in_own_network(setup))
    found = {name: (kind, mtu, [f"{ip}/{n}" for ip, n in ips if ip[:4] != "fe80"]) for name, ips, kind, mtu in rows}
    assert found == {
        "lo": ("loopback", 65536, ["127.0.0.1/8", "::1/128"]),
        "eth7": ("ethernet", 9000, ["10.9.0.1/24", "10.9.0.2/24", "fd09::1/64"]),
        "eth7:old": ("ethernet", 9000, ["10.8.0.1/16"]),
        "docker0": ("container", 1500, ["172.17.0.1/16"]),
        "vpn": ("tunnel", 1500, ["10.6.0.1/32"]),
    }


@pytest.mark.parametrize(
    ("name", "hardware", "driver", "kind"),
    [
        ("ibp5s0", 32, "ipoib", "infiniband"),
        ("office", 65534, "wireguard", "tunnel"),
        ("wlp3s0", 1, "", "wifi"),
        ("thunderbolt0", 1, "", "thunderbolt"),
        ("br-3f9c01d2e4aa", 1, "bridge", "container"),
        ("br0", 1, "bridge", "ethernet"),
    ],
)
def test_links_that_no_test_machine_has_get_their_kind(name, hardware, driver, kind):
    assert netlink.kind_of(name, hardware, netlink.IFF_UP, driver) == kind


def test_the_machines_id_differs_exactly_when_loopback_does():
    code = "print(json.dumps(system.machine_id()))"
    assert answer_of(code) == current().machine_id() != answer_of(code, *in_own_network(""))


def test_another_users_port_gives_the_user_but_no_process():
    need_root()
    code = """
import socket
with socket.create_server(("127.0.0.1", 0)) as listener:
    port = listener.getsockname()[1]
    system.port_holder(port)  # imports what it needs while it may still read it
    if os.fork() == 0:
        listener.close()
        os.setuid(65534)
        print(json.dumps(system.port_holder(port)), flush=True)
        os._exit(0)
    os.wait()"""
    assert answer_of(code) == [None, "root", None]


def test_a_supervisor_finds_and_reaps_an_orphan_that_wiped_its_environment():
    code = """
import subprocess
system.become_supervisor()
tool = subprocess.Popen(["sleep", "600"])
rank = system.spawn(["sh", "-c", "env -i setsid sleep 600 & echo $!"], ".", {**os.environ, TAG: "run|0"})
other = system.spawn(["sleep", "600"], ".", {**os.environ, TAG: "other|0"})
orphan = int(rank.stdout.readline())
while system.identify(rank.pid): time.sleep(0.01)
found = system.tagged("run|")
for process in found: system.kill(process)
while os.path.exists(f"/proc/{orphan}"): system.reap_orphans([rank.pid, other.pid])
pids = [process.pid for process in found]
print(json.dumps([pids == [orphan], os.waitpid(rank.pid, 0)[1], other.poll(), tool.poll()]))
other.kill(), tool.kill()"""
    assert answer_of(code) == [True, 0, None, None]


def test_a_name_that_looks_like_fields_does_not_confuse_the_table(tmp_path):
    program = tmp_path / "a) Z 1 (b"
    program.symlink_to(shutil.which("sh"))
    with subprocess.Popen([program], stdin=subprocess.PIPE) as child:
        assert procfs.stat(child.pid).parent == os.getpid() and current().identify(child.pid)


def test_signals_work_on_a_kernel_without_pidfds(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    system = current()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        system.kill(system.identify(child.pid)._replace(started="earlier"))
        system.terminate(system.identify(child.pid))
        assert child.wait() == -15


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/user.slice", {"user.slice/memory.max": "max"}, Memory(64 * GIB, 48 * GIB)),
        (
            "0::/pod/app",
            {"pod/memory.max": 8 * GIB, "pod/memory.current": 7 * GIB, "pod/memory.stat": f"inactive_file {2 * GIB}"},
            Memory(8 * GIB, 3 * GIB),
        ),
        (
            "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1",
            {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": GIB},
            Memory(4 * GIB, 3 * GIB),
        ),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, Memory(64 * GIB, 48 * GIB)),
    ],
)
def test_memory_stays_within_the_containers_limit(tmp_path, group, files, expected):
    meminfo = f"MemTotal: {64 * 2**20} kB\nMemFree: 1000 kB\nMemAvailable: {48 * 2**20} kB"
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in {"proc/meminfo": meminfo, "proc/self/cgroup": group, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert procfs.memory(str(tmp_path)) == expected
