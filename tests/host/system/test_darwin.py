"""The samples are written to the tools' documented formats; none was recorded on a Mac."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.contract.facts import Address, Interface, Memory, PortHolder, Process, Usage
from launcher.host.system import TAG, darwin_formats
from launcher.host.system.darwin import Darwin
from launcher.host.system.posix import tag_among
from tests.support.waiting import wait_until

IFCONFIG = """\
lo0: flags=8049<UP,LOOPBACK,RUNNING,MULTICAST> mtu 16384
\toptions=1203<RXCSUM,TXCSUM,TXSTATUS,SW_TIMESTAMP>
\tinet 127.0.0.1 netmask 0xff000000
\tinet6 ::1 prefixlen 128
gif0: flags=8010<POINTOPOINT,MULTICAST> mtu 1280
stf0: flags=0<> mtu 1280
en0: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 1500
\tether 02:00:00:00:00:01
\tinet6 fe80::1c2a:5bff:fe00:1%en0 prefixlen 64 secured scopeid 0x6
\tinet 192.0.2.10 netmask 0xffffff00 broadcast 192.0.2.255
\tinet 192.0.2.11 netmask 0xffffffff broadcast 192.0.2.11
\tstatus: active
en1: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 1500 constrained
\tinet 198.51.100.7 netmask 0xfffffe00 broadcast 198.51.101.255
en2: flags=8963<UP,BROADCAST,SMART,RUNNING,PROMISC,SIMPLEX,MULTICAST> mtu 1500
\tmedia: autoselect <full-duplex>
en3: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 9000
\tinet 192.168.0.1 netmask 0xfffffffc broadcast 192.168.0.3
en7: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 1500
\tinet 203.0.113.4 netmask 0xffffff00 broadcast 203.0.113.255
en8: flags=8822<BROADCAST,SMART,SIMPLEX,MULTICAST> mtu 1500
\tinet 10.0.0.1 netmask 0xff000000 broadcast 10.255.255.255
bridge0: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 1500
\tinet 169.254.7.9 netmask 0xffff0000 broadcast 169.254.255.255
\tConfiguration:
\t\tid 0:0:0:0:0:0 priority 0 hellotime 0 fwddelay 0
\tmember: en2 flags=3<LEARNING,DISCOVER>
\t        ifmaxaddr 0 port 9 priority 0 path cost 0
bridge100: flags=8a63<UP,BROADCAST,SMART,RUNNING,ALLMULTI,SIMPLEX,MULTICAST> mtu 1500
\tinet 192.168.64.1 netmask 0xffffff00 broadcast 192.168.64.255
utun4: flags=8051<UP,POINTOPOINT,RUNNING,MULTICAST> mtu 1280
\tinet 100.64.0.5 --> 100.64.0.1 netmask 0xffffffff
"""
PORTS = {"Ethernet": "en0", "Wi-Fi": "en1", "Thunderbolt 1": "en2", "Thunderbolt 2": "en3"}
PORTS |= {"Thunderbolt Ethernet Slot 0": "en7", "Thunderbolt Bridge": "bridge0"}
NETWORKSETUP = "".join(f"\nHardware Port: {p}\nDevice: {d}\nEthernet Address: N/A\n" for p, d in PORTS.items())
VM_STAT = """\
Mach Virtual Memory Statistics: (page size of 16384 bytes)
Pages free:                               10000.
Pages active:                            400000.
Pages inactive:                          380000.
Pages speculative:                         9000.
Pages purgeable:                           2000.
"Translation faults":                 123456789.
File-backed pages:                       300000.
Anonymous pages:                         489000.
"""
PS = """\
    1     0     1 Ss    13424  12:03.51 Mon Mar  2 08:00:01 2026
 4312  4300  4312 Ts   901120 754:07.25 Tue Mar 10 21:15:42 2026
 4313  4312  4312 Z         0   0:00.00 Tue Mar 10 21:15:43 2026
"""
NETSTAT = """\
Active Internet connections (including servers)
Proto Recv-Q Send-Q  Local Address          Foreign Address        (state)
tcp4       0      0  192.0.2.10.8100        192.0.2.12.52011       ESTABLISHED
tcp46      0      0  *.29501                *.*                    LISTEN
"""


def mac(**outputs):
    return Darwin(lambda argv: outputs.get(Path(argv[0]).name.replace("-", "_"), ""))


def test_interfaces_that_are_up_come_with_addresses_and_kinds():
    ethernet = (Address("fe80::1c2a:5bff:fe00:1", 64), Address("192.0.2.10", 24), Address("192.0.2.11", 32))
    assert mac(ifconfig=IFCONFIG, networksetup=NETWORKSETUP).interfaces() == [
        Interface("lo0", (Address("127.0.0.1", 8), Address("::1", 128)), "loopback", 16384),
        Interface("en0", ethernet, "ethernet", 1500),
        Interface("en1", (Address("198.51.100.7", 23),), "wifi", 1500),
        Interface("en3", (Address("192.168.0.1", 30),), "thunderbolt", 9000),
        Interface("en7", (Address("203.0.113.4", 24),), "ethernet", 1500),
        Interface("bridge0", (Address("169.254.7.9", 16),), "thunderbolt", 1500),
        Interface("bridge100", (Address("192.168.64.1", 24),), "container", 1500),
        Interface("utun4", (Address("100.64.0.5", 32),), "tunnel", 1280),
    ]


def test_the_thunderbolt_bridge_is_known_in_any_language():
    found = mac(ifconfig=IFCONFIG, networksetup="Hardware Port: 雷雳网桥\nDevice: bridge0\n").interfaces()
    assert [interface.name for interface in found if interface.kind == "thunderbolt"] == ["bridge0"]


def test_available_memory_includes_the_file_cache():
    assert mac(sysctl="17179869184\n", vm_stat=VM_STAT).memory() == Memory(2**34, 312_000 * 16384)


def test_the_process_table_has_times_in_minutes_and_no_zombies():
    _, rank = darwin_formats.processes(PS)
    assert rank == (Process(4312, "Tue Mar 10 21:15:42 2026"), 4300, 4312, Usage(754 * 60 + 7.25, 901120 * 1024, True))


def test_a_silent_ps_is_an_error_and_not_an_empty_machine():
    with pytest.raises(OSError, match="ps"):
        mac().tagged("job")


def test_another_users_port_is_taken_though_its_holder_is_hidden():
    assert mac(netstat=NETSTAT).port_holder(29501) == PortHolder(None, None, None)
    assert mac(netstat=NETSTAT).port_holder(8100) is mac(netstat=NETSTAT).port_holder(9501) is None


@pytest.mark.parametrize(
    ("words", "environment", "tag"),
    [
        (["python", "", "a b"], ["HOME=/Users/ml", f"{TAG}=/my runs/1|0"], "/my runs/1|0"),
        (["grep", f"{TAG}=/runs/1|0"], [f"NOT_{TAG}=/runs/1|0"], ""),
        (["sleep", "5"], [], ""),
    ],
)
def test_a_tag_is_read_only_from_the_environment(words, environment, tag):
    block = len(words).to_bytes(4, "little") + "\0".join(["/usr/bin/program\0\0\0", *words, *environment, ""]).encode()
    assert tag_among(darwin_formats.variables(block)) == tag


def test_the_python_stub_is_skipped_until_the_developer_tools_are_there(tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.host.system.places.distinct_programs", lambda _: ["/usr/bin/python3", "/opt/python3"])
    assert mac().pythons() == mac(xcode_select=f"{tmp_path}/removed\n").pythons() == ["/opt/python3"]
    assert mac(xcode_select=f"{tmp_path}\n").pythons() == ["/usr/bin/python3", "/opt/python3"]


def test_names_are_counted_in_letters_and_must_be_utf8():
    assert mac().name_problem("é" * 255) is None
    assert "255" in mac().name_problem("x" * 256)
    assert "UTF-8" in mac().name_problem(os.fsdecode(b"caf\xe9"))


def test_a_supervisor_keeps_the_mac_awake_and_knows_a_hidden_orphan_by_its_group(tmp_path):
    caffeinate = tmp_path / "caffeinate"
    caffeinate.write_text('#!/bin/sh\necho "$@" > "$0.arguments"')
    caffeinate.chmod(0o755)
    code = f"""
import os
from launcher.host.system.darwin import Darwin
system = Darwin(arguments=lambda pid: b"", caffeinate="{caffeinate}")
system.become_supervisor()
rank = system.spawn(["sh", "-c", "sleep 600 & echo $!"], ".", {{**os.environ, "{TAG}": "run|0"}})
orphan = int(rank.stdout.readline())
rank.wait()
system.reap_orphans([])
[(process, tag)] = system.tagged("run|").items()
system.kill(process)
print(os.getpid(), process.pid == orphan, tag)"""
    pid, *found = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[3], text=True
    ).split()
    assert found == ["True", "run|0"]
    arguments = tmp_path / "caffeinate.arguments"
    assert wait_until(lambda: arguments.exists() and arguments.read_text()) == f"-i -s -w {pid}\n"
