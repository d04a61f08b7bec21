"""What macOS's tools print, as records. Nothing here runs anything."""

from __future__ import annotations

from typing import NamedTuple

from launcher.contract.facts import Address, Interface, InterfaceKind, Process, Usage

PS_COLUMNS = ("pid", "ppid", "pgid", "state", "rss", "time", "lstart")
# Virtual machines and Internet Sharing count their bridges from 100.
CONTAINER_NAMES = ("bridge10", "vmnet", "vmenet", "vboxnet", "vnic")


class PsRow(NamedTuple):
    process: Process
    parent: int
    group: int
    usage: Usage


def processes(ps: str) -> list[PsRow]:
    """Parses the live processes from `ps` with PS_COLUMNS."""
    found = []
    for row in map(str.split, ps.splitlines()):
        if len(row) >= len(PS_COLUMNS) and not row[3].startswith("Z"):
            pid, parent, group, state, kilobytes, time, *started = row
            usage = Usage(_seconds(time), int(kilobytes) * 1024, state.startswith("T"))
            # The start is a date, so it differs between boots too.
            found.append(PsRow(Process(int(pid), " ".join(started)), int(parent), int(group), usage))
    return found


def variables(block: bytes) -> bytes:
    """Cuts the variables out of a KERN_PROCARGS2 block, where they follow a count, the program and its arguments."""
    count = int.from_bytes(block[:4], "little")
    words = block[4:].partition(b"\0")[2].lstrip(b"\0").split(b"\0", count)
    return words[count] if len(words) > count else b""


def interfaces(ifconfig: str, networksetup: str) -> list[Interface]:
    ports = _hardware_ports(networksetup)
    found = []
    for block in ifconfig.replace("\n\t", "\t").splitlines():
        head, *lines = block.split("\t")
        name, _, details = head.partition(": ")
        flags = details.partition("<")[2].partition(">")[0].split(",")
        addresses = tuple(_address(line.split()) for line in lines if line.startswith(("inet ", "inet6 ")))
        if "UP" in flags and addresses:
            mtu = _after("mtu", details.split())
            found.append(Interface(name, addresses, _kind(name, flags, ports.get(name, "")), int(mtu) if mtu else None))
    return found


def available_memory(vm_stat: str) -> int:
    """Free pages, and those that the system gives up without swapping: the file cache and purgeable memory."""
    page = int(_after("of", vm_stat.split()) or 0)
    pages = {name: value.strip(" .") for name, _, value in (line.partition(":") for line in vm_stat.splitlines())}
    return page * sum(int(pages.get(name, 0)) for name in ("Pages free", "File-backed pages", "Pages purgeable"))


def socket_owners(lsof: str, port: int) -> list[int]:
    """Processes that listen on the port, or whose connection leads to it, from `lsof -F pn`."""
    owners, pid = [], 0
    for line in lsof.splitlines():
        if line.startswith("p"):
            pid = int(line[1:])
        elif line.startswith("n") and line.endswith(f":{port}"):  # a connection reads LOCAL->REMOTE
            owners.append(pid)
    return owners


def is_listening(netstat: str, port: int) -> bool:
    rows = map(str.split, netstat.splitlines())
    return any(row[5:6] == ["LISTEN"] and row[3].endswith(f".{port}") for row in rows)


def _hardware_ports(networksetup: str) -> dict[str, str]:
    ports, port = {}, ""
    for label, _, value in (line.partition(": ") for line in networksetup.splitlines()):
        if label == "Hardware Port":
            port = value
        elif label == "Device":
            ports[value] = port
    return ports


def _kind(name: str, flags: list[str], port: str) -> InterfaceKind:
    if "LOOPBACK" in flags:
        return "loopback"
    if "POINTOPOINT" in flags or name.startswith("feth"):  # ZeroTier's
        return "tunnel"
    # Ports have other names in other languages. "Thunderbolt Ethernet" is an ordinary adapter.
    if name == "bridge0" or ("Thunderbolt" in port and "Ethernet" not in port):
        return "thunderbolt"
    if port in ("Wi-Fi", "AirPort", "WLAN") or name.startswith(("awdl", "llw")):
        return "wifi"
    return "container" if name.startswith(CONTAINER_NAMES) else "ethernet"


def _address(words: list[str]) -> Address:
    ip = words[1].partition("%")[0]
    if words[0] == "inet6":
        return Address(ip, int(_after("prefixlen", words) or 128))
    return Address(ip, bin(int(_after("netmask", words) or "0xffffffff", 16)).count("1"))


def _after(label: str, words: list[str]) -> str | None:
    return words[words.index(label) + 1] if label in words[:-1] else None


def _seconds(time: str) -> float:
    days, _, clock = time.rpartition("-")
    return int(days or 0) * 86400 + sum(float(part) * 60.0**i for i, part in enumerate(reversed(clock.split(":"))))
