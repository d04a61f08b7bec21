import logging
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from launcher.remote.ssh import Dialer
from tests.support import security_key
from tests.support.sshd import make_key
from tests.support.waiting import wait_until

NO_KEY = "# no key"
PASSWORD = "pä ss'$word"


def password_hosts(site, **passwords):
    return {
        name: site.host(name, server=site.server(authorized=NO_KEY, password=password))
        for name, password in passwords.items()
    }


def failed_passwords(servers):
    return sum(server.log.read_text().count("Failed password") for server in servers.values())


@pytest.mark.parametrize("kind", ["ecdsa", "rsa"])
def test_a_second_key_is_tried_after_the_first(site, kind):
    make_key(site.folder / "wrong")
    server = site.server(authorized=make_key(site.folder / "key", kind))
    site.host("a", f"IdentityFile {site.folder}/wrong", f"IdentityFile {site.folder}/key", server=server)
    assert site.reach("a", server) == "paramiko"


def test_a_key_path_with_a_token(site):
    server = site.server(authorized=make_key(site.folder / "key-127.0.0.1"))
    assert site.reach("a", site.host("a", f"IdentityFile {site.folder}/key-%h", server=server)) == "ssh"


def test_a_refused_key_is_named_as_a_refused_login(site):
    site.host("a", server=site.server(authorized=NO_KEY))
    finding = site.refusal("a")
    assert finding.message == f"login refused for {site.client.user}@127.0.0.1 (the host accepts: publickey)"
    assert "`ssh-copy-id a`" in finding.remedy


def test_a_key_that_others_can_read_is_not_used(site):
    site.host("a")
    site.client.key.chmod(0o644)
    assert site.refusal("a").remedy == f"run `chmod 600 {site.client.key}`"


def test_one_agent_signs_for_many_hosts_at_once(site):
    servers = {name: site.host(name) for name in "abcdef"}
    site.start_agent(site.client.key)
    site.client.key.unlink()
    assert site.reach_all(servers) == {"paramiko"}


def test_identities_only_keeps_the_agents_other_keys_back(site):
    site.host("a", "IdentitiesOnly yes", server=site.server(authorized=make_key(site.folder / "other")))
    site.start_agent(site.folder / "other")
    assert "login refused" in site.refusal("a").message


def test_an_identity_agent(site, monkeypatch):
    server = site.host("a", f"IdentityAgent {site.start_agent(site.client.key)}")
    monkeypatch.delenv("SSH_AUTH_SOCK")
    site.client.key.unlink()
    assert site.reach("a", server) == "ssh"


def test_an_agent_that_has_gone_is_passed_over(site, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(site.folder / "gone"))
    assert site.reach("a", site.host("a")) == "paramiko"


@pytest.mark.parametrize("place", ["beside the key", "in the settings", "in the agent"])
def test_a_user_certificate(site, place):
    server = site.server(authorized=f"cert-authority {make_key(site.folder / 'ca')}")
    key = site.client.key
    subprocess.run(["ssh-keygen", "-qs", site.folder / "ca", "-I", "me", "-n", site.client.user, key], check=True)
    if place == "in the agent":
        site.start_agent(key)
    if place != "beside the key":
        key.with_name(f"{key.name}-cert.pub").rename(site.folder / "cert.pub")
    site.host("a", *[f"CertificateFile {site.folder}/cert.pub"] * (place == "in the settings"), server=server)
    assert site.reach("a", server) == "ssh"


def test_an_emulated_hardware_key_wins_over_a_password(site, monkeypatch):
    public = site.folder / "token.pub"
    site.helper(sys.executable, security_key.__file__, site.folder / "agent", public)
    monkeypatch.setenv("SSH_AUTH_SOCK", str(site.folder / "agent"))
    authorized = wait_until(lambda: public.exists() and public.read_text())
    server = site.host("a", server=site.server("PasswordAuthentication yes", authorized=authorized))
    person = site.sit_down()
    assert (site.reach("a", server), person.asked) == ("ssh", [])


def test_a_server_that_wants_no_authentication_as_tailscales_does(site, carrier):
    server = site.host("a", server=site.server("PermitEmptyPasswords yes", authorized=NO_KEY, password=""))
    assert site.reach("a", server) == carrier
    assert "Accepted none" in server.log.read_text()


@pytest.mark.slow
def test_a_passphrase_is_asked_for_once(site):
    key = make_key(site.folder / "locked", passphrase=PASSWORD)
    servers = {n: site.host(n, f"IdentityFile {site.folder}/locked", server=site.server(authorized=key)) for n in "abc"}
    assert "ssh-add" in site.refusal("a").remedy
    person = site.sit_down("typo", PASSWORD)
    site.reach_all(servers)
    site.reach("a", servers["a"])
    assert [question.startswith("Enter passphrase") for question in person.asked] == [True, True]


def test_a_password_is_asked_for_once_and_a_key_is_suggested(site, carrier):
    servers = password_hosts(site, a=PASSWORD, b=PASSWORD, c=PASSWORD)
    person = site.sit_down(PASSWORD)
    assert site.reach_all(servers) == site.reach_all(servers) == {carrier}
    assert len(person.asked) == len(person.told) == 1
    assert "ssh-copy-id" in person.told[0]


def test_the_debug_log_names_the_client_and_each_method_but_not_the_password(site, carrier, caplog):
    caplog.set_level(logging.DEBUG, "launcher")
    servers = password_hosts(site, a=PASSWORD)
    site.sit_down(PASSWORD)
    site.reach_all(servers)
    steps = {
        "paramiko": ("using paramiko", "host key, ssh-ed25519 SHA256:", "offering the public key", "trying a password"),
        "ssh": ("cannot honour compression", "Server host key: ssh-ed25519", "Offering public key", "method: password"),
    }
    assert [step for step in steps[carrier] if step not in caplog.text] == []
    assert "$word" not in caplog.text


def test_a_mistyped_password_goes_to_one_host_only(site, carrier):
    servers = password_hosts(site, a=PASSWORD, b=PASSWORD, c=PASSWORD)
    person = site.sit_down("typo", PASSWORD)
    site.reach_all(servers)
    assert (len(person.asked), failed_passwords(servers)) == (2, 1)


def test_hosts_with_different_passwords_each_keep_their_own(site, carrier):
    servers = password_hosts(site, a="first", b="second")
    person = site.sit_down("first", "second")
    for name in "abab":
        site.reach(name, servers[name])
    assert (len(person.asked), failed_passwords(servers)) == (2, 1)


def test_three_wrong_passwords_are_a_refused_login_and_are_forgotten(site, carrier):
    servers = password_hosts(site, a=PASSWORD, b=PASSWORD)
    site.sit_down("one", "two", "three", PASSWORD)
    assert "login refused" in site.refusal("a").message
    site.reach("b", servers["b"])
    assert failed_passwords(servers) == 3


def test_an_empty_answer_ends_the_questions(site, carrier):
    password_hosts(site, a=PASSWORD, b=PASSWORD)
    person = site.sit_down("")
    assert all("login refused" in site.refusal(name).message for name in "ab")
    assert len(person.asked) == 1


def test_with_no_terminal_a_password_host_is_a_refused_login(site):
    password_hosts(site, a=PASSWORD)
    assert "(the host accepts: publickey, password)" in site.refusal("a").message


def test_a_key_and_a_password_together(site):
    server = site.host("a", server=site.server("AuthenticationMethods publickey,password", password=PASSWORD))
    person = site.sit_down(PASSWORD)
    assert (site.reach("a", server), len(person.asked)) == ("ssh", 1)


def test_a_jump_hosts_password_is_asked_for_once(site):
    site.client.config.write_text("KexAlgorithms curve25519-sha256\nConnectTimeout 60\n")  # for a loaded machine
    password_hosts(site, jump=PASSWORD)
    server = site.host("gpu*", "ProxyJump jump")
    person = site.sit_down(PASSWORD)
    site.reach_all({"gpu1": server, "gpu2": server})
    assert len(person.asked) == 1


def test_typing_a_jump_hosts_password_uses_up_no_time(site, monkeypatch):
    site.client.config.write_text("ConnectTimeout 60\n")
    password_hosts(site, jump=PASSWORD)
    server = site.host("gpu", "ProxyJump jump")
    person = site.sit_down()
    clock = SimpleNamespace(skipped=0, typing=False)

    def monotonic():
        if clock.typing:
            clock.skipped += 10
        return time.monotonic() + clock.skipped

    def type_for_two_minutes(question):
        clock.typing = True
        wait_until(lambda: clock.skipped >= 120, "the login to read the clock")
        clock.typing = False
        return PASSWORD

    monkeypatch.setattr("launcher.remote.ssh.system.time", SimpleNamespace(monotonic=monotonic))
    person.secret = type_for_two_minutes
    assert site.reach("gpu", server) == "ssh"


def test_the_users_own_askpass_program_is_left_to_answer(site, monkeypatch):
    servers = password_hosts(site, a="secret")
    (site.folder / "askpass").write_text("#!/bin/sh\necho secret\n")
    (site.folder / "askpass").chmod(0o700)
    monkeypatch.setenv("SSH_ASKPASS", str(site.folder / "askpass"))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    site.dialer = Dialer(None)
    assert site.reach("a", servers["a"]) == "ssh"


def test_a_password_asked_through_pam_is_shared_too(site):
    pam = ("UsePAM yes", "KbdInteractiveAuthentication yes", "PasswordAuthentication no")
    servers = {name: site.host(name, server=site.server(*pam, authorized=NO_KEY, password=PASSWORD)) for name in "ab"}
    person = site.sit_down(PASSWORD)
    assert (site.reach_all(servers), len(person.asked)) == ({"ssh"}, 1)
