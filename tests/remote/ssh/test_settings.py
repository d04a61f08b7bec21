"""What `ssh NAME` reaches, the dialer reaches."""

import socket
import subprocess

import pytest

from tests.support.sshd import free_port
from tests.support.waiting import wait_until

CHEAP_HANDSHAKES = "KexAlgorithms curve25519-sha256\n"


def test_an_alias_in_an_included_file(site):
    server = site.host("a")
    included = site.client.config.rename(site.folder / "more.conf")
    site.client.config.write_text(f"Include {included}\n")
    assert site.reach("a", server) == "paramiko"


def test_an_alias_under_match(site):
    server = site.host("a")
    site.client.config.write_text(f'Match originalhost gpu* exec "true"\nHostName 127.0.0.1\nPort {server.port}\n')
    assert site.reach("gpu7", server) == "paramiko"


@pytest.mark.parametrize("line", ["ProxyJump none", "IdentityFile /no/such/key"])
def test_settings_that_make_fabric_raise(site, line):
    assert site.reach("a", site.host("a", line)) == "paramiko"


def test_a_fabric_configuration_file_has_no_say(site):
    (site.client.home / ".fabric.yaml").write_text("gateway: 'false'\n")
    assert site.reach("a", site.host("a")) == "paramiko"


def test_jump_hosts_are_passed_in_order(site):
    last = site.host("a", "ProxyJump first,second")
    second = site.host("second", server=site.server(f"PermitOpen 127.0.0.1:{last.port}"))
    site.host("first", server=site.server(f"PermitOpen 127.0.0.1:{second.port}"))
    assert site.reach("a", last) == "ssh"


def test_a_proxy_command(site):
    jump = site.host("jump")
    assert site.reach("a", site.host("a", "ProxyCommand ssh -W %h:%p jump")) == "ssh"
    assert "Accepted publickey" in jump.log.read_text()


def test_a_broken_proxy_command_is_quoted(site):
    site.host("a", "ProxyCommand sh -c 'echo token expired >&2'")
    assert site.refusal("a").message == "ssh failed: token expired"


def test_a_jump_host_with_max_startups_2_lets_every_host_through(site):
    site.client.config.write_text(CHEAP_HANDSHAKES)
    jump, server = site.host("jump", server=site.server("MaxStartups 2")), site.server()
    site.host("gpu*", "ProxyJump jump", server=server)
    with (
        socket.create_connection(("127.0.0.1", jump.port)) as one,
        socket.create_connection(("127.0.0.1", jump.port)) as two,
    ):
        assert one.recv(4) == two.recv(4) == b"SSH-"
        assert subprocess.run(["ssh", "gpu0", "true"], capture_output=True).returncode == 255
    assert site.reach_all({f"gpu{n}": server for n in range(16)}) == {"ssh"}


def test_many_names_for_one_sshd_with_max_startups_2(site):
    server = site.host("gpu*", server=site.server("MaxStartups 2"))
    assert site.reach_all({f"gpu{n}": server for n in range(16)}) == {"paramiko"}


def test_a_host_that_is_down_behind_a_jump_host_is_told_from_the_jump_host_being_down(site):
    port = free_port()
    site.host("jump")
    site.host("a", "ProxyJump jump", f"Port {port}")
    site.host("b", f"ProxyJump 127.0.0.1:{port}")
    assert site.refusal("a").message.startswith(f"the jump host cannot connect to 127.0.0.1 port {port}")
    assert site.refusal("b").message == f"127.0.0.1 port {port} refused the connection"


def test_a_refusal_by_the_jump_host_is_named_as_such(site):
    site.host("jump", server=site.server(authorized="# no one"))
    site.host("a", "ProxyJump jump")
    assert site.refusal("a").message.startswith("at the jump host, login refused")


def test_a_running_control_master_is_used_and_left_running(site):
    server = site.host("a", f"ControlPath {site.folder}/master")
    site.helper("ssh", "-MN", "-oLogLevel=QUIET", "a")
    wait_until((site.folder / "master").exists)
    server.authorized_keys.write_text("")  # as when each login takes a second factor
    assert site.reach("a", server) == site.reach("a", server) == "ssh"


def test_control_persist_makes_one_login_serve_later_commands(site):
    server = site.host("a", f"ControlPath {site.folder}/master", "ControlMaster auto", "ControlPersist 60")
    try:
        assert site.reach("a", server) == site.reach("a", server) == "ssh"
        assert server.log.read_text().count("Accepted publickey") == 1
    finally:
        subprocess.run(["ssh", "-O", "exit", "a"], capture_output=True)


def test_settings_for_interactive_logins_do_not_disturb_the_stream(site, carrier):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        forward = f"LocalForward 127.0.0.1:{taken.getsockname()[1]} 127.0.0.1:{free_port()}"
        habits = ["RequestTTY force", "RemoteCommand tmux", "PermitLocalCommand yes", "LocalCommand echo hello"]
        server = site.host("a", *habits, forward, "ExitOnForwardFailure yes", "LogLevel QUIET")
        assert site.reach("a", server) == carrier


def test_a_forwarded_agent_reaches_the_command(site):
    site.start_agent(site.client.key)
    site.host("a", "ForwardAgent yes")
    assert site.client.public_key.encode() in site.output(site.dialer.open("a", "a", "ssh-add -L"))
