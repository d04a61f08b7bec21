import random
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher import Cluster
from launcher.contract.errors import Unreachable
from launcher.remote.ssh import Dialer
from tests.support.sshd import free_port
from tests.support.waiting import wait_until


def test_every_byte_arrives_in_both_directions(site, carrier):
    assert site.reach("a", site.host("a")) == carrier
    data = random.Random(1).randbytes(9_000_000) + b"\n~.\n"
    channel = site.dialer.open("a", "a", f"head -c {len(data)}")
    threading.Thread(target=channel.write, args=(data,)).start()
    assert site.output(channel) == data


def test_stderr_is_kept_apart_and_a_flood_of_it_blocks_nothing(site, carrier):
    site.host("a")
    channel = site.dialer.open("a", "a", "yes | head -c 6000000 >&2; echo last words >&2; echo done")
    assert site.output(channel) == b"done\n"
    assert channel.error_text().endswith("y\nlast words\n")
    assert len(channel.error_text()) <= 8192


def test_a_missing_command_shows_only_the_shells_message(site, carrier):
    site.host("a")
    channel = site.dialer.open("a", "a", "no-such-program")
    assert site.output(channel) == b""
    [line] = channel.error_text().splitlines()
    assert "no-such-program" in line


def test_an_unfinished_line_of_stderr_has_none_of_sshs_log_in_it(site, carrier):
    site.host("a")
    channel = site.dialer.open("a", "a", "printf 'no room' >&2")
    assert site.output(channel) == b""
    assert channel.error_text() == "no room"


def test_close_ends_a_blocked_read_and_a_blocked_write(site, carrier):
    server = site.host("a")
    channel = site.dialer.open("a", "a", "echo up; until [ -e go ]; do sleep 0.1; done")
    assert channel.read() == b"up\n"
    with ThreadPoolExecutor() as pool:
        reading, writing = pool.submit(channel.read), pool.submit(channel.write, bytes(50_000_000))
        wait_until(lambda: reading.running() and writing.running())
        channel.close()
        assert reading.result() == b""
        assert isinstance(writing.exception(), OSError)
    (server.home / "go").touch()


def test_closing_the_dialer_gives_each_command_the_end_of_its_input(site, carrier):
    server = site.host("a")
    channel = site.dialer.open("a", "a", "echo up; cat; touch ended")
    assert channel.read() == b"up\n"
    site.dialer.close()
    wait_until((server.home / "ended").exists)
    assert channel.read() == b""


def test_closing_the_dialer_ends_a_handshake_that_is_under_way(site, carrier):
    site.client.config.write_text(site.client.config.read_text() + "ConnectTimeout 1000\n")
    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor() as pool:
        port = mute.getsockname()[1]
        site.client.known_hosts.write_text(f"[127.0.0.1]:{port} {site.client.public_key}\n")
        opening = pool.submit(site.dialer.open, "a", f"127.0.0.1:{port}", "true")
        with mute.accept()[0]:
            site.dialer.close()
            assert isinstance(opening.exception(60), Unreachable)


def test_the_target_may_carry_user_and_port(site, carrier):
    server = site.host("a")
    assert site.reach(f"{site.client.user}@127.0.0.1:{server.port}", server) == carrier


def test_the_plain_case_uses_gcm_and_no_nagle(site):
    site.host("a")
    channel = site.dialer.open("a", "a", "cat")
    transport = channel._connection.transport
    assert transport.local_cipher == transport.remote_cipher == "aes128-gcm@openssh.com"
    assert transport.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_cipher_that_ssh_would_refuse_is_refused(site):
    site.host("a", server=site.server("Ciphers aes128-cbc"))
    assert "no matching cipher" in site.refusal("a").message


def test_a_cipher_that_paramiko_lacks_goes_through_ssh(site):
    assert site.reach("a", site.host("a", server=site.server("Ciphers chacha20-poly1305@openssh.com"))) == "ssh"


def test_a_closed_port_is_named(site, carrier):
    port = free_port()
    site.client.known_hosts.write_text(f"[127.0.0.1]:{port} {site.client.public_key}\n")
    assert site.refusal(f"127.0.0.1:{port}").message == f"127.0.0.1 port {port} refused the connection"


def test_a_silent_host_is_given_up_after_the_users_timeout(site, carrier):
    site.client.config.write_text(site.client.config.read_text() + "ConnectTimeout 1\n")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = mute.getsockname()[1]
        site.client.known_hosts.write_text(f"[127.0.0.1]:{port} {site.client.public_key}\n")
        assert site.refusal(f"127.0.0.1:{port}").message == f"no answer from 127.0.0.1 port {port} within 1 s"


def test_a_server_that_always_hangs_up_is_given_up(site, carrier, monkeypatch):
    monkeypatch.setattr("launcher.remote.ssh.gate.TIMEOUT", 0.3)
    server = site.host("a", server=site.server("MaxStartups 1"))
    with socket.create_connection(("127.0.0.1", server.port)) as holder:
        assert holder.recv(4) == b"SSH-"
        assert "MaxStartups" in site.refusal("a").remedy


def test_a_mistake_in_the_ssh_settings_is_shown_with_its_line(site):
    site.client.config.write_text("Host a\n  HostNam 127.0.0.1\n")
    assert "line 2: Bad configuration option: hostnam" in site.refusal("a").message


def test_a_target_is_never_an_option_of_ssh(site):
    assert "is not a host name" in site.refusal("-V").message


def test_a_missing_ssh_is_named(site, monkeypatch):
    monkeypatch.setenv("PATH", str(site.folder))
    site.dialer = Dialer(None)
    assert "no `ssh`" in site.refusal("a").message


@pytest.mark.parametrize(("call", "loaded"), [("", "False"), (".preload()", "True")])
def test_paramiko_is_imported_only_when_wanted(call, loaded):
    code = f"import sys, launcher.remote.ssh as s; s.Dialer(None){call}; print('paramiko' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == loaded


@pytest.mark.parametrize("command", ["echo this gateway needs a PTY", "echo this gateway needs a PTY >&2; exit 1"])
def test_a_login_that_says_one_line_and_ends_is_quoted(site, tmp_path, monkeypatch, command):
    site.host("gate", server=site.server(f"ForceCommand {command}"))
    monkeypatch.chdir(tmp_path)
    with Cluster(hosts=["gate"], script="/train.py") as cluster, pytest.raises(Unreachable, match="needs a PTY"):
        cluster.plan()
