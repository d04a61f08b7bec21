"""The macOS layer on sample output, and on Linux."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.contract.facts import Address, Interface, Memory, PortHolder, Process, Usage
from launcher.host.system import TAG
from launcher.host.system.darwin import formats as darwin_formats
from launcher.host.system.darwin import metal
from launcher.host.system.posix import tag_among
from tests.support.macos import IFCONFIG, NETSTAT, NETWORKSETUP, PS, VM_STAT, mac
from tests.support.waiting import wait_until


def test_interfaces_that_are_up_come_with_addresses_and_kinds():
    local = [Address(f"fe80::1c2a:5bff:fe00:{number}", 64) for number in range(6)]
    ethernet = (local[1], Address("2001:db8::10", 64), Address("192.0.2.10", 24), Address("192.0.2.11", 32))
    assert mac(ifconfig=IFCONFIG, networksetup=NETWORKSETUP).interfaces() == [
        Interface("lo0", (Address("127.0.0.1", 8), Address("::1", 128), Address("fe80::1", 64)), "loopback", 16384),
        Interface("en0", ethernet, "ethernet", 1500),
        Interface("en1", (local[2], Address("198.51.100.7", 23)), "wifi", 1500),
        Interface("en3", (Address("192.168.0.1", 30),), "thunderbolt", 9000),
        Interface("en7", (Address("203.0.113.4", 24),), "ethernet", 1500),
        Interface("bridge0", (local[3], Address("169.254.7.9", 16)), "thunderbolt", 1500),
        Interface("awdl0", (local[4],), "wifi", 1500),
        Interface("bridge100", (Address("192.168.64.1", 24),), "container", 1500),
        Interface("utun0", (local[5],), "tunnel", 1380),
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
    assert (
        mac(netstat=NETSTAT).port_holder(29501)
        == mac(netstat=NETSTAT).port_holder(8200)
        == PortHolder(None, None, None)
    )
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
from launcher.host.system.darwin.system import Darwin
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
        [sys.executable, "-c", code], cwd=Path(__file__).parents[4], text=True
    ).split()
    assert found == ["True", "run|0"]
    arguments = tmp_path / "caffeinate.arguments"
    assert wait_until(lambda: arguments.exists() and arguments.read_text()) == f"-i -s -w {pid}\n"


def test_a_listener_on_one_address_is_found_and_a_closed_connection_is_not():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert mac(netstat=NETSTAT.replace("8200", str(port))).hides_listener(port)
        assert not mac(netstat=NETSTAT.replace(".9501", f".{port}")).hides_listener(port)


@pytest.mark.parametrize(
    ("answer", "sysctl", "gibibytes", "limit"),
    [
        ("115448725504\n", "0", 128, 115448725504),
        ("", "14000", 16, 14000 * 2**20),
        ("0\n", "0", 16, 11453246122),
        ("", "", 64, 48 * 2**30),
    ],
)
def test_metals_limit_is_its_own_answer_or_the_sysctl_or_the_default(answer, sysctl, gibibytes, limit):
    assert metal.working_set(answer, sysctl, gibibytes * 2**30) == limit
