"""Windows' adapters and TCP sockets, from the IP Helper library: its tools' output depends on the language."""

from __future__ import annotations

import ctypes
import itertools
import socket
import struct
from collections.abc import Iterator
from ctypes import byref, c_int32, c_uint8, c_uint32, c_uint64, c_void_p, c_wchar_p
from typing import Any, Callable, NamedTuple

from launcher.contract.facts import Address, Interface, InterfaceKind
from launcher.host.system.windows.api import library

TOO_SMALL = (111, 122)
OUT_OF_MEMORY = 14  # Wine's answer when the table keeps growing while it reads it
NO_DATA = 232
ONLY_UNICAST = 0x2 | 0x4 | 0x8
OPER_STATUS_UP, DAD_DUPLICATE = 1, 2
LISTENING, ESTABLISHED = 2, 5
TCP_TABLES = {LISTENING: 3, ESTABLISHED: 4}  # TCP_TABLE_OWNER_PID_LISTENER and TCP_TABLE_OWNER_PID_CONNECTIONS
# By IANA type.
KINDS: dict[int, InterfaceKind] = {
    23: "tunnel",
    24: "loopback",
    53: "tunnel",
    71: "wifi",
    131: "tunnel",
    199: "infiniband",
}
CONTAINER_NAMES = ("vEthernet (WSL", "vEthernet (Default Switch", "vEthernet (nat", "vEthernet (Docker", "VMware Net")

iphlpapi = library("iphlpapi")


class _Unicast(ctypes.Structure):
    _fields_ = (
        *(("head", c_uint64), ("next", c_void_p), ("address", c_void_p), ("address_size", ctypes.c_size_t)),
        *(("origins", c_int32 * 2), ("dad_state", c_int32), ("lifetimes", c_uint32 * 3), ("prefix", c_uint8)),
    )


class _Adapter(ctypes.Structure):
    _fields_ = (
        *(("head", c_uint64), ("next", c_void_p), ("guid", c_void_p), ("unicast", c_void_p), ("lists", c_void_p * 4)),
        *(("description", c_wchar_p), ("name", c_wchar_p), ("mac", c_uint8 * 8), ("mac_size", c_uint32)),
        *(("flags", c_uint32), ("mtu", c_int32), ("type", c_uint32), ("status", c_int32)),
    )


class Socket(NamedTuple):
    state: int
    local_port: int
    remote_port: int
    pid: int


def interfaces() -> list[Interface]:
    table = _fetch(lambda data, size: iphlpapi.GetAdaptersAddresses(socket.AF_UNSPEC, ONLY_UNICAST, None, data, size))
    found = []
    for adapter in _linked(_Adapter, ctypes.addressof(table) if len(table) else None):
        entries = _linked(_Unicast, adapter.unicast)
        addresses = tuple(_address(entry) for entry in entries if entry.dad_state != DAD_DUPLICATE)
        if adapter.status == OPER_STATUS_UP and addresses:
            kind = _kind(adapter.name, adapter.description or "", adapter.type)
            found.append(Interface(adapter.name, addresses, kind, adapter.mtu if adapter.mtu > 0 else None))
    return found


def sockets(wanted: int) -> list[Socket]:
    """List the sockets in one state: LISTENING or ESTABLISHED."""
    four = _tcp_table(socket.AF_INET, TCP_TABLES[wanted], "<I4xH6xH2xI")
    six = _tcp_table(socket.AF_INET6, TCP_TABLES[wanted], "<20xH22xH2xII")
    rows = [*four, *((state, near, far, pid) for near, far, state, pid in six)]
    return [
        Socket(state, socket.ntohs(near), socket.ntohs(far), pid) for state, near, far, pid in rows if state == wanted
    ]


def _kind(name: str, description: str, iana_type: int) -> InterfaceKind:
    if name.startswith(CONTAINER_NAMES) or description.startswith("VirtualBox Host-Only"):
        return "container"
    if description.startswith(("TAP-", "ZeroTier")):
        return "tunnel"
    if description.startswith(("Thunderbolt(TM) Networking", "USB4(TM) P2P")):
        return "thunderbolt"
    return KINDS.get(iana_type, "ethernet")


def _address(entry: _Unicast) -> Address:
    family = int.from_bytes(ctypes.string_at(entry.address, 2), "little")
    offset, size = (4, 4) if family == socket.AF_INET else (8, 16)
    return Address(socket.inet_ntop(family, ctypes.string_at(entry.address + offset, size)), entry.prefix)


def _linked(kind: type[ctypes.Structure], address: int | None) -> Iterator[Any]:
    while address:
        entry = kind.from_address(address)
        yield entry
        address = entry.next


def _tcp_table(family: int, kind: int, layout: str) -> Iterator[tuple[int, ...]]:
    table = _fetch(lambda data, size: iphlpapi.GetExtendedTcpTable(data, size, 0, family, kind, 0)).raw
    return struct.iter_unpack(layout, table[4 : 4 + int.from_bytes(table[:4], "little") * struct.calcsize(layout)])


def _fetch(call: Callable[[object, object], int]) -> ctypes.Array[ctypes.c_char]:
    size = c_uint32(1 << 15)
    for attempt in itertools.count():  # the table may grow between one call and the next
        data = ctypes.create_string_buffer(size.value)
        code = call(data, byref(size))
        if code in (0, NO_DATA):
            return ctypes.create_string_buffer(0) if code else data
        may_pass = code in TOO_SMALL or (code == OUT_OF_MEMORY and attempt < 20)
        if not may_pass:
            break
    raise OSError(f"cannot read the network's state: Windows error {code}")
