"""What macOS's tools print, for one made-up Mac mini with a Thunderbolt cable.

The layout follows Apple's source (ifconfig and netstat in network_cmds, vm_stat in system_cmds). Which lines appear,
and in what order, follows output that people have published: glpi-project/glpi-agent#673, libnet/libnet#105 and
ntop/ntopng#6453. An interface's first address is nearly always its link-local one.
"""

from pathlib import Path

from launcher.host.system.darwin.system import Darwin

IFCONFIG = """\
lo0: flags=8049<UP,LOOPBACK,RUNNING,MULTICAST> mtu 16384
\toptions=1203<RXCSUM,TXCSUM,TXSTATUS,SW_TIMESTAMP>
\tinet 127.0.0.1 netmask 0xff000000
\tinet6 ::1 prefixlen 128\x20
\tinet6 fe80::1%lo0 prefixlen 64 scopeid 0x1\x20
\tnd6 options=201<PERFORMNUD,DAD>
gif0: flags=8010<POINTOPOINT,MULTICAST> mtu 1280
stf0: flags=0<> mtu 1280
anpi0: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 1500
\toptions=400<CHANNEL_IO>
\tether 02:00:00:00:00:0a
\tmedia: none
\tstatus: inactive
en0: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 1500
\toptions=50b<RXCSUM,TXCSUM,VLAN_HWTAGGING,AV,CHANNEL_IO>
\tether 02:00:00:00:00:01
\tinet6 fe80::1c2a:5bff:fe00:1%en0 prefixlen 64 secured scopeid 0x6\x20
\tinet6 2001:db8::10 prefixlen 64 autoconf secured\x20
\tinet 192.0.2.10 netmask 0xffffff00 broadcast 192.0.2.255
\tinet 192.0.2.11 netmask 0xffffffff broadcast 192.0.2.11
\tnd6 options=201<PERFORMNUD,DAD>
\tmedia: autoselect (1000baseT <full-duplex,flow-control>)
\tstatus: active
en1: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 1500 constrained
\toptions=6460<TSO4,TSO6,CHANNEL_IO,PARTIAL_CSUM,ZEROINVERT_CSUM>
\tether 02:00:00:00:00:02
\tinet6 fe80::1c2a:5bff:fe00:2%en1 prefixlen 64 secured scopeid 0x7\x20
\tinet 198.51.100.7 netmask 0xfffffe00 broadcast 198.51.101.255
\tnd6 options=201<PERFORMNUD,DAD>
\tmedia: autoselect
\tstatus: active
en2: flags=8963<UP,BROADCAST,SMART,RUNNING,PROMISC,SIMPLEX,MULTICAST> mtu 1500
\toptions=460<TSO4,TSO6,CHANNEL_IO>
\tether 02:00:00:00:00:03
\tmedia: autoselect <full-duplex>
\tstatus: active
en3: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 9000
\tinet 192.168.0.1 netmask 0xfffffffc broadcast 192.168.0.3
en7: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 1500
\tinet 203.0.113.4 netmask 0xffffff00 broadcast 203.0.113.255
en8: flags=8822<BROADCAST,SMART,SIMPLEX,MULTICAST> mtu 1500
\tinet 10.0.0.1 netmask 0xff000000 broadcast 10.255.255.255
bridge0: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 1500
\toptions=63<RXCSUM,TXCSUM,TSO4,TSO6>
\tether 02:00:00:00:00:03
\tinet6 fe80::1c2a:5bff:fe00:3%bridge0 prefixlen 64 secured scopeid 0x10\x20
\tinet 169.254.7.9 netmask 0xffff0000 broadcast 169.254.255.255
\tConfiguration:
\t\tid 0:0:0:0:0:0 priority 0 hellotime 0 fwddelay 0
\t\tmaxage 0 holdcnt 0 proto stp maxaddr 100 timeout 1200
\t\troot id 0:0:0:0:0:0 priority 0 ifcost 0 port 0
\t\tipfilter disabled flags 0x0
\tmember: en2 flags=3<LEARNING,DISCOVER>
\t        ifmaxaddr 0 port 9 priority 0 path cost 0
\tnd6 options=201<PERFORMNUD,DAD>
\tmedia: autoselect
\tstatus: active
awdl0: flags=8863<UP,BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 1500
\tinet6 fe80::1c2a:5bff:fe00:4%awdl0 prefixlen 64 scopeid 0x11\x20
bridge100: flags=8a63<UP,BROADCAST,SMART,RUNNING,ALLMULTI,SIMPLEX,MULTICAST> mtu 1500
\tinet 192.168.64.1 netmask 0xffffff00 broadcast 192.168.64.255
utun0: flags=8051<UP,POINTOPOINT,RUNNING,MULTICAST> mtu 1380
\tinet6 fe80::1c2a:5bff:fe00:5%utun0 prefixlen 64 scopeid 0x12\x20
\tnd6 options=201<PERFORMNUD,DAD>
utun4: flags=8051<UP,POINTOPOINT,RUNNING,MULTICAST> mtu 1280
\tinet 100.64.0.5 --> 100.64.0.1 netmask 0xffffffff
"""
_PORTS = {"Ethernet": "en0", "Wi-Fi": "en1", "Thunderbolt 1": "en2", "Thunderbolt 2": "en3"}
_PORTS |= {"Thunderbolt Ethernet Slot 0": "en7", "Thunderbolt Bridge": "bridge0"}
NETWORKSETUP = "".join(f"\nHardware Port: {p}\nDevice: {d}\nEthernet Address: N/A\n" for p, d in _PORTS.items())
NETWORKSETUP += "\nVLAN Configurations\n===================\n"
_PAGES = {
    "Pages free": 10000,
    "Pages active": 400000,
    "Pages inactive": 380000,
    "Pages speculative": 9000,
    "Pages throttled": 0,
    "Pages wired down": 120000,
    "Pages purgeable": 2000,
    '"Translation faults"': 123456789,
    "Pages purged": 77000,
    "File-backed pages": 300000,
    "Anonymous pages": 489000,
    "Pages stored in compressor": 210000,
    "Pages occupied by compressor": 90000,
    "Pages tag-storage free": 2200,
}
VM_STAT = "Mach Virtual Memory Statistics: (page size of 16384 bytes)\n"
VM_STAT += "".join(f"{label + ':':35} {count:16}.\n" for label, count in _PAGES.items())
PS = """\
    1     0     1 Ss    13424  12:03.51 Mon Mar  2 08:00:01 2026
 4312  4300  4312 Ts   901120 754:07.25 Tue Mar 10 21:15:42 2026
 4313  4312  4312 Z         0   0:00.00 Tue Mar 10 21:15:43 2026
"""
NETSTAT = """\
Active Internet connections (including servers)
Proto Recv-Q Send-Q  Local Address                                 Foreign Address                               (state)
tcp4       0      0  192.0.2.10.8100        192.0.2.12.52011       ESTABLISHED
tcp6       0      0  fe80::1c2a:5bff:.9501  fe80::1c2a:5bff:.52012 TIME_WAIT
tcp46      0      0  *.29501                *.*                    LISTEN
tcp4       0      0  127.0.0.1.8200         *.*                    LISTEN
"""


def mac(**outputs):
    """The macOS layer, with tools that print what is given under their names."""
    return Darwin(lambda argv: outputs.get(Path(argv[0]).name.replace("-", "_"), ""))


def interfaces():
    return tuple(mac(ifconfig=IFCONFIG, networksetup=NETWORKSETUP).interfaces())
