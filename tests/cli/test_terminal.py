import re
import sys

import pexpect

SCRIPT = r"""
    import sys
    print("[bold red]not markup[/] :smile: \x1b[31mred\x1b[0m \x1b]0;title\x07\x1b[2Jend")
    sys.stdout.buffer.write(b"caf\xe9 \xc3\xa9\n")
"""


def project_for(cluster):
    hosts = cluster.hosts_file('[job]\nscript = "job.py"', hosts=["node1", "node2"])
    return cluster.project({"job.py": SCRIPT, "hosts.toml": hosts, "data": bytes(3 * 10**6)})


def test_off_a_terminal_the_jobs_lines_are_plain_and_alone_on_stdout(cluster):
    result = cluster.ddpctl("run", cwd=project_for(cluster), check=True)

    assert sorted(result.stdout.splitlines()) == [
        f"{tag} {text}"
        for tag in ("[node1:0]", "[node2:1]")
        for text in ("[bold red]not markup[/] :smile: red end", "caf\\xe9 é")
    ]
    assert "\x1b" not in result.stderr


def test_on_a_terminal_each_host_has_a_colour_and_the_sync_has_a_bar(cluster):
    program, *words = cluster.command(sys.executable, "-m", "launcher", "run")
    env = cluster.environment({"TERM": "xterm", "NO_COLOR": ""})
    with pexpect.spawn(program, words, cwd=project_for(cluster), env=env, encoding="utf-8", timeout=120) as child:
        screen = child.read()

    assert len(set(re.findall(r"\x1b\[(\d+)m\[node\d:\d\]", screen))) == 2
    assert "[bold red]not markup[/] :smile: \x1b[31mred\x1b[0m end" in screen
    assert "syncing" in screen


def test_a_reader_that_goes_away_ends_ddpctl_quietly(cluster):
    project = cluster.project({"job.py": "for number in range(200_000): print(number)"})
    cluster.ddpctl("run", "-H", "node1", "job.py", cwd=project, check=True)

    with cluster.popen("logs", "-H", "node1", cwd=project) as logs:
        assert logs.stdout.readline() == "[node1:0] 0\n"
        logs.stdout.close()
        assert (logs.wait(60), logs.stderr.read()) == (141, "")
