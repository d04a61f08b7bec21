"""The shipped code, on the oldest Python that hosts may have and on the newest."""

import subprocess

import pytest

from tests.support.jobs import STAY
from tests.support.lab import CHECKOUT
from tests.support.needs import TOOLS, need_program

VERSIONS = ["3.9", "3.15"]
IMPORT_ALL = """
import importlib, pkgutil, sys
sys.path.insert(0, sys.argv[1])
for package in ("launcher.contract", "launcher.host"):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        if "windows" not in module.name and "win32" not in module.name:
            print(importlib.import_module(module.name).__name__)
"""


def python(version):
    return need_program(f"python{version}", TOOLS / "pythons" / version / "bin")


@pytest.mark.parametrize("version", VERSIONS)
def test_every_shipped_module_imports_with_the_standard_library_alone(version):
    argv = [python(version), "-B", "-I", "-S", "-W", "error", "-c", IMPORT_ALL, CHECKOUT]

    assert "launcher.host.supervisor.main" in subprocess.check_output(argv, text=True).split()


def test_a_job_runs_with_one_host_on_each(make_cluster):
    cluster = make_cluster(2)
    for host, version in zip(cluster.hosts, VERSIONS, strict=True):
        wrapper = f"printf '#!/bin/sh\\nexec {python(version)} \"$@\"' > /tmp/python && chmod 755 /tmp/python"
        cluster.on(host, f"{wrapper} && mount --bind /tmp/python /usr/bin/python3", root=True)
    failing = "import os, time\nif os.environ['RANK'] == '1': raise ValueError('no rows')\ntime.sleep(600)"
    hosts = 'hosts = ["node1", "node2"]\n[defaults]\npython = "/usr/bin/python3"'
    project = cluster.project({"stay.py": STAY, "fail.py": failing, "hosts.toml": hosts})

    def ddpctl(*words, check=True):
        return cluster.ddpctl(*words, cwd=project, check=check)

    ddpctl("start", "stay.py")
    for host, version in zip(cluster.hosts, VERSIONS, strict=True):
        assert any(python(version) in p.command and "supervisor" in p.command for p in cluster.processes(host))
    assert all(rank["memory_bytes"] for rank in ddpctl("status", "--json").json()["ranks"])
    assert "ranks 0-1 on node1, node2" in ddpctl("stacks").stdout
    assert ddpctl("logs").stdout.count("joined on port") == 2
    assert len(ddpctl("exec", "--json", "python", "-V").json()["results"]) == 2
    assert len(ddpctl("pull", "--json", "stay.py").json()["pulled"]) == 2
    assert (
        ddpctl("run", "--replace", "--json", "fail.py", check=False).json()["cause"]["summary"] == "ValueError: no rows"
    )

    saving = "import os; os.makedirs('ckpt', exist_ok=True); open('ckpt/' + os.environ['RANK'], 'w').write('saved')"
    (project / "save.py").write_text(saving)
    (project / "hosts.toml").write_text(f'{hosts}\n[job]\ncollectives = "bridge"\non_exit = ["touch", "told"]')
    ddpctl("push", "stay.py", "--to", "data")
    ddpctl("run", "--wait", "--share", "ckpt", "save.py")
    assert len(ddpctl("top", "--json").json()["hosts"]) == 2
    ddpctl("exec", "cat", "ckpt/0", "ckpt/1", "data/stay.py")
