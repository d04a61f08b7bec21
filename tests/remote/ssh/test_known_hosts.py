import re
import subprocess

import fabric
import paramiko
import pytest

from tests.support.sshd import make_key


def no_login_was_tried(server):
    return not re.search("Accepted|authenticating user", server.log.read_text())


def test_an_unknown_key_is_refused_though_fabric_alone_accepts_it(site):
    server = site.host("a", known=False)
    finding = site.refusal("a")
    assert (finding.message, no_login_was_tried(server)) == ("the host key is not known", True)
    assert "`ssh a`" in finding.remedy

    config = fabric.Config(lazy=True, ssh_config=paramiko.SSHConfig())
    keys = {"key_filename": str(site.client.key), "look_for_keys": False}
    with fabric.Connection("127.0.0.1", port=server.port, config=config, connect_kwargs=keys) as trusting:
        trusting.open()
        assert trusting.is_connected


def test_an_unknown_key_is_shown_and_stored_once_accepted(site):
    server = site.host("a", known=False)
    person = site.sit_down(True)
    site.reach("a", server)
    site.reach("a", server)
    [question] = person.asked
    fingerprint = subprocess.check_output(["ssh-keygen", "-lf", "-"], input=server.host_key, text=True).split()[1]
    assert fingerprint in question
    assert server.host_key in site.client.known_hosts.read_text()


def test_an_unknown_key_that_the_user_declines_is_not_stored(site):
    server = site.host("a", known=False)
    site.sit_down(False)
    assert site.refusal("a").message == "the host key is not known"
    assert (site.client.known_hosts.read_text(), no_login_was_tried(server)) == ("", True)


def test_a_jump_hosts_key_is_asked_about_once(site):
    site.host("jump", known=False)
    server = site.host("gpu*", "ProxyJump jump")
    person = site.sit_down(True)
    site.reach_all({f"gpu{n}": server for n in range(3)})
    assert len(person.asked) == 1


def test_strict_checking_asks_nothing(site):
    site.host("a", "StrictHostKeyChecking yes", known=False)
    person = site.sit_down(True)
    assert (site.refusal("a").message, person.asked) == ("the host key is not known", [])


def test_accept_new_needs_no_terminal(site):
    server = site.host("a", "StrictHostKeyChecking accept-new", known=False)
    site.reach("a", server)
    assert server.host_key in site.client.known_hosts.read_text()


@pytest.mark.parametrize("checking", ["ask", "accept-new"])
def test_a_changed_key_is_refused_and_the_remedy_works(site, checking):
    server = site.host("a", f"StrictHostKeyChecking {checking}", known=False)
    site.client.known_hosts.write_text(f"[127.0.0.1]:{server.port} {make_key(site.folder / 'old')}\n")
    person = site.sit_down(True)
    finding = site.refusal("a")
    assert "has changed" in finding.message
    assert (person.asked, no_login_was_tried(server)) == ([], True)
    subprocess.run(finding.remedy.split("`")[1], shell=True, check=True, capture_output=True)
    site.reach("a", server)


def test_a_revoked_key_is_refused_even_where_it_is_also_listed(site):
    server = site.host("a")
    site.client.known_hosts.write_text(f"{server.known_hosts_line}@revoked * {server.host_key}\n")
    assert "revoked" in site.refusal("a").message


@pytest.mark.parametrize("names", ["[127.0.0.1]:{port},![127.*]:{port}", "[127.0.0.1]:1", "#,[127.0.0.1]:{port}"])
def test_a_line_that_is_not_for_this_host_does_not_count(site, names):
    server = site.host("a", known=False)
    site.client.known_hosts.write_text(f"{names.format(port=server.port)} {server.host_key}\n")
    assert site.refusal("a").message == "the host key is not known"


def test_hashed_names_among_lines_that_paramiko_cannot_load(site):
    server = site.host("a")
    subprocess.run(["ssh-keygen", "-Hf", site.client.known_hosts], check=True, capture_output=True)
    others = f"@cert-authority *.example {site.client.public_key}\nbroken\n\n|1|x ssh-rsa !!\n\xe9\n".encode("latin-1")
    site.client.known_hosts.write_bytes(others + site.client.known_hosts.read_bytes())
    assert site.reach("a", server) == "paramiko"


def test_a_wildcard(site):
    server = site.host("a", known=False)
    site.client.known_hosts.write_text(f"[127.0.0.?]:* {server.host_key}\n")
    assert site.reach("a", server) == "ssh"


def test_a_certificate_authority(site):
    authority = make_key(site.folder / "ca")
    make_key(site.folder / "host")
    sign = ["ssh-keygen", "-q", "-s", site.folder / "ca", "-h", "-I", "a", "-n", "127.0.0.1", site.folder / "host.pub"]
    subprocess.run(sign, check=True)
    server = site.server(f"HostKey {site.folder}/host", f"HostCertificate {site.folder}/host-cert.pub")
    site.host("a", server=server, known=False)
    site.client.known_hosts.write_text(f"@cert-authority * {authority}\n")
    assert site.reach("a", server) == "ssh"


@pytest.mark.parametrize(("file", "expected"), [("hosts", "paramiko"), ("my hosts", "ssh")])
def test_a_host_key_alias_in_another_file(site, file, expected):
    server = site.host("a", "HostKeyAlias pool", f'UserKnownHostsFile "{site.folder / file}"', known=False)
    (site.folder / file).write_text(f"pool {server.host_key}\n")
    assert site.reach("a", server) == expected


@pytest.mark.parametrize("kind", ["ecdsa", "rsa"])
def test_the_known_one_of_a_hosts_keys_is_asked_for(site, kind):
    server = site.host("a", server=site.server(key_kinds=("ed25519", kind)), known=False)
    site.client.known_hosts.write_text(f"[127.0.0.1]:{server.port} {server.host_keys[kind]}\n")
    assert site.reach("a", server) == "paramiko"
