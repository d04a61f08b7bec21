import contextlib

import pytest

from tests.support.waiting import wait_until


def refused(cluster, project, *args, code):
    result = cluster.ddpctl(*(args or ["run"]), cwd=project)
    assert result.returncode == code, result
    assert "Traceback" not in result.output
    assert result.stderr.count("error:") == result.stderr.count("  fix:") >= 1
    assert not any(list(cluster.home(host).glob(f".ddpctl/jobs/{project.name}/*/runs/*")) for host in cluster.hosts)
    return result.stderr


def job(cluster, rest="", hosts=None, script="print('ran')"):
    return cluster.project(
        {"train.py": script, "hosts.toml": cluster.hosts_file(f'{rest}\n[job]\nscript = "train.py"', hosts)}
    )


@contextlib.contextmanager
def changed(cluster, host, do, undo):
    cluster.on(host, do, root=True)
    try:
        yield
    finally:
        cluster.on(host, undo, root=True)


def test_an_unknown_key_gets_a_suggestion(cluster):
    assert "procs" in refused(cluster, job(cluster, "porcs = 2"), code=2).partition("fix:")[2]


def test_a_missing_script_gets_a_suggestion(cluster):
    assert "did you mean train.py?" in refused(cluster, job(cluster), "run", "trian.py", code=2)


def test_a_job_with_no_program_is_told_so(cluster):
    assert "nothing to run" in refused(cluster, cluster.project({"hosts.toml": cluster.hosts_file()}), code=2)


def test_a_script_that_git_ignores_is_told_how_to_get_it_synced(cluster):
    project = job(cluster)
    (project / ".gitignore").write_text("train.py\n")

    assert "[sync] include" in refused(cluster, project, code=3)


def test_a_script_that_was_never_synced_is_named_with_its_folder(cluster):
    assert "there is no train.py in " in refused(cluster, job(cluster), "run", "--no-sync", code=3)


@pytest.mark.parametrize("verb", ["run", "plan"])
def test_a_secret_that_is_not_set_is_named(cluster, verb):
    hosts = cluster.hosts_file('[job]\nscript = "train.py"\nsecrets = ["NO_SUCH_TOKEN"]')
    assert "NO_SUCH_TOKEN" in refused(cluster, cluster.project({"train.py": "", "hosts.toml": hosts}), verb, code=2)


def test_every_bad_host_gets_its_own_message(cluster):
    cluster.lab.cut(3)
    try:
        errors = refused(cluster, job(cluster, hosts=["node1", "nobody@node2", "node3"]), code=3)
    finally:
        cluster.lab.heal(3)

    login, unreachable = errors.split("error: ")[1:]
    assert login.startswith("node2: ") and "ssh-copy-id" in login
    assert unreachable.startswith("node3: ")


def test_a_host_with_no_python_says_so(cluster):
    project = cluster.project({"train.py": ""})
    hide = "mount --bind /dev/null /usr/bin/python3; mount -t tmpfs none /usr/local/bin"
    with changed(cluster, 2, hide, "umount /usr/bin/python3 /usr/local/bin"):
        errors = refused(cluster, project, "run", "-H", "node1,node2", "train.py", code=3)

    assert "node2: there is no Python 3.9 or later" in errors


def test_a_python_that_is_not_there_is_named_once_for_all_hosts(cluster):
    errors = refused(cluster, job(cluster), "run", "--python", "~/no $(touch pwned) 'venv/python", code=3)

    assert errors.count("error:") == 1
    assert "node[1-3]: python = ~/no $(touch pwned) 'venv/python" in errors
    assert not (cluster.home(1) / "pwned").exists()


def test_a_job_that_needs_torch_gets_the_install_line(cluster):
    errors = refused(cluster, job(cluster, script="import torch"), "run", "--python", "/usr/bin/python3", code=3)

    assert "/usr/bin/python3 -m pip install torch" in errors


def test_a_workdir_that_cannot_be_written_is_named(cluster):
    assert "/proc/nowhere" in refused(cluster, job(cluster, 'workdir = "/proc/nowhere"'), code=3)


def test_a_launch_that_fails_on_one_host_starts_no_rank_anywhere(cluster):
    project = job(cluster, script="open('ran', 'w')")
    runs = f"/home/{cluster.lab.user(3)}/.ddpctl/jobs/{project.name}/node3/runs"
    cluster.on(3, f"mkdir -p {runs} && chmod 500 {runs}")

    result = cluster.ddpctl("run", cwd=project)

    assert result.returncode == 3
    assert "node3: Permission denied" in result.stderr
    wait_until(lambda: not any(map(cluster.processes, cluster.hosts)), "all hosts to be clear")
    assert not any((cluster.home(host) / "ddpctl" / project.name / "ran").exists() for host in cluster.hosts)


@pytest.mark.parametrize("words", [["strat"], ["logs", "--rank", "x"], ["run", "--procs", "0", "train.py"]])
def test_bad_usage_exits_with_2(cluster, words):
    result = cluster.ddpctl(*words, cwd=job(cluster))

    assert result.returncode == 2
    assert "Error:" in result.stderr


def test_errors_are_json_too(cluster):
    result = cluster.ddpctl("run", "--json", "--python", "/nowhere", cwd=job(cluster)).json()

    assert result["ok"] is False
    assert [(finding["severity"], finding["hosts"]) for finding in result["findings"]] == [("error", cluster.hosts)]
