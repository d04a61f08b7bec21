from launcher.contract.facts import Address, Interface
from launcher.plan.network import fingerprint, in_waves, pairs, plan_dials
from tests.support.sites import site


def with_addresses(name, number, kind, *ips):
    return site(name, number, facts={"interfaces": (Interface("net0", tuple(Address(ip, 24) for ip in ips), kind),)})


def directions(dials):
    return {(name, dial.host) for name, own in dials.items() for dial in own}


def test_a_launch_dials_only_the_first_host_and_one_neighbour():
    sites = [site(name, number) for number, name in enumerate("abcd", 1)]
    assert [a.name + b.name for a, b in pairs(sites, None)] == ["ab", "ba", "bc", "ca", "cd", "da"]
    assert len(pairs(sites, None, every_pair=True)) == 12


def test_two_hosts_never_dial_each_other_through_a_tunnel_at_once():
    sites = [with_addresses(name, number, "tunnel", f"10.9.0.{number}") for number, name in enumerate("abc", 1)]
    dials = plan_dials(sites, None, every_pair=True)
    first, second = map(directions, in_waves(sites, dials))
    assert first | second == directions(dials)
    assert first == {(target, source) for source, target in second}


def test_without_a_tunnel_all_dials_go_at_once():
    sites = [site("a", 1), site("b", 2)]
    assert in_waves(sites, plan_dials(sites, None)) == [plan_dials(sites, None), {}]


def test_a_new_temporary_ipv6_address_keeps_a_remembered_choice_but_a_new_subnet_does_not():
    monday, tuesday, moved = (
        fingerprint([with_addresses("a", 1, "ethernet", "10.0.0.1", ip)]) for ip in ("fd01::a", "fd01::b", "fd02::a")
    )
    assert monday == tuesday != moved
