"""Linux's interfaces, from the kernel itself: `ip` may be missing, and /sys may show another namespace."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator

from launcher.contract.facts import Address, Interface, InterfaceKind

HEADER = struct.Struct("=IHHII")  # nlmsghdr
LINK = struct.Struct("=xxHiI4x")  # ifinfomsg: hardware type, index, flags
ADDRESS = struct.Struct("=BBBxi")  # ifaddrmsg: family, prefix, flags, index
NLMSG_ERROR, NLMSG_DONE, RTM_GETLINK, RTM_GETADDR, DUMP_REQUEST = 2, 3, 18, 22, 0x301
IFLA_IFNAME, IFLA_MTU, IFLA_LINKINFO, IFLA_INFO_KIND = 3, 4, 18, 1
IFA_ADDRESS, IFA_LOCAL, IFA_LABEL, IFA_F_DADFAILED = 1, 2, 3, 0x8
IFF_UP, IFF_LOOPBACK, IFF_POINTOPOINT = 0x1, 0x8, 0x10
ARPHRD_INFINIBAND = 32

CONTAINER_NAMES = ("docker", "virbr", "br-", "cni", "podman", "lxcbr", "lxdbr", "incusbr", "flannel", "cilium", "kube-")
TUNNEL_DRIVERS = ("wireguard", "tun", "ipip", "sit", "gre", "gretap", "ip6tnl", "vxlan", "geneve")


def interfaces() -> list[Interface]:
    links = dict(_links())
    found: dict[str, Interface] = {}
    for message in _dump(RTM_GETADDR, ADDRESS.size):
        family, prefix, flags, index = ADDRESS.unpack_from(message)
        if index not in links or family not in (socket.AF_INET, socket.AF_INET6) or flags & IFA_F_DADFAILED:
            continue
        values = _attributes(message[ADDRESS.size :])
        # On a point-to-point link, IFA_ADDRESS is the far end.
        address = Address(socket.inet_ntop(family, values.get(IFA_LOCAL) or values[IFA_ADDRESS]), prefix)
        # Gloo knows an address with a label such as eth0:1 by that label alone.
        name = _text(values.get(IFA_LABEL, b"")) or links[index].name
        interface = found.get(name, links[index])
        found[name] = interface._replace(name=name, addresses=(*interface.addresses, address))
    return list(found.values())


def _links() -> Iterator[tuple[int, Interface]]:
    for message in _dump(RTM_GETLINK, LINK.size):
        hardware, index, flags = LINK.unpack_from(message)
        if flags & IFF_UP:
            values = _attributes(message[LINK.size :])
            name = _text(values[IFLA_IFNAME])
            driver = _text(_attributes(values.get(IFLA_LINKINFO, b"")).get(IFLA_INFO_KIND, b""))
            mtu = struct.unpack("=I", values[IFLA_MTU])[0] if IFLA_MTU in values else None
            yield index, Interface(name, (), kind_of(name, hardware, flags, driver), mtu)


def kind_of(name: str, hardware: int, flags: int, driver: str) -> InterfaceKind:
    if flags & IFF_LOOPBACK:
        return "loopback"
    if name.startswith(CONTAINER_NAMES):
        return "container"
    if hardware == ARPHRD_INFINIBAND:
        return "infiniband"
    if driver in TUNNEL_DRIVERS or flags & IFF_POINTOPOINT:
        return "tunnel"
    if name.startswith("thunderbolt"):
        return "thunderbolt"
    if name.startswith("wl") or os.path.exists(f"/sys/class/net/{name}/phy80211"):
        return "wifi"
    return "ethernet"


def _dump(request: int, body_size: int) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.sendto(HEADER.pack(HEADER.size + body_size, request, DUMP_REQUEST, 1, 0) + bytes(body_size), (0, 0))
        while True:
            data = kernel.recv(1 << 17)
            while data:
                size, kind, *_ = HEADER.unpack_from(data)
                if kind == NLMSG_DONE:
                    return
                if kind == NLMSG_ERROR:
                    code = -struct.unpack_from("=i", data, HEADER.size)[0]
                    raise OSError(code, f"cannot list network interfaces: {os.strerror(code)}")
                yield data[HEADER.size : size]
                data = data[_aligned(size) :]


def _attributes(data: bytes) -> dict[int, bytes]:
    values = {}
    while len(data) >= 4:
        size, kind = struct.unpack_from("=HH", data)
        values[kind & 0x3FFF] = data[4:size]  # the top two bits are flags
        data = data[_aligned(max(size, 4)) :]
    return values


def _aligned(size: int) -> int:
    return (size + 3) & ~3


def _text(value: bytes) -> str:
    return os.fsdecode(value.rstrip(b"\0"))
