import subprocess
import sys

import pytest

from tests.support import lab
from tests.support.cluster import NAMESPACES, LoopbackCluster
from tests.support.leaks import LeakCheck
from tests.support.needs import need, need_root
from tests.support.waiting import wait_until

DETACH = "setsid sleep 612 </dev/null >/dev/null 2>&1 &"


@pytest.fixture(scope="module")
def loopback(tmp_path_factory):
    made = LoopbackCluster(tmp_path_factory.mktemp("loopback"), 2)
    yield made
    made.down()


@pytest.fixture(params=["cluster", "loopback"])
def rig(request):
    return request.getfixturevalue(request.param)


def end_leaks(check):
    wait_until(lambda: [process.command for process in check.leaked(0)] == ["sleep 612"], "the one leak")
    check.leaked(0)[0].kill()


def test_each_host_has_its_own_home_and_a_python_with_torch(rig):
    find_torch = f"{rig.python} -c 'import importlib.metadata as m; print(m.version(\"torch\"))'"
    rig.run("ssh", "node2", f"{find_torch} > found", check=True)
    assert (rig.home("node2") / "found").read_text() == rig.on("node2", "cat ~/found").stdout != ""
    assert not (rig.home("node1") / "found").exists()


def test_a_process_left_on_a_host_is_a_leak(rig):
    check = LeakCheck()
    rig.run("ssh", "node1", DETACH, check=True)
    wait_until(lambda: "sleep 612" in [process.command for process in rig.processes("node1")])
    end_leaks(check)


def test_a_detached_local_process_is_a_leak():
    check = LeakCheck()
    subprocess.run(DETACH, shell=True, check=True)
    end_leaks(check)


def test_hosts_cannot_see_the_checkout(cluster):
    assert cluster.lab
    assert cluster.on("node1", f"test -e '{lab.CHECKOUT}/launcher'", check=False).returncode == 1


def test_a_host_can_be_cut_off_healed_and_rebooted(cluster):
    cluster.lab.cut(2)
    assert cluster.run("ssh", "-oConnectTimeout=1", "node2", "true").returncode == 255
    cluster.lab.heal(2)
    cluster.on("node2", DETACH)
    cluster.lab.reboot(2)
    assert cluster.processes("node2") == []
    assert cluster.run("ssh", "node2", "hostname").stdout == "node2\n"


def test_only_a_lab_whose_owner_has_died_is_cleared(cluster):
    need_root()
    need(lab.available(), NAMESPACES)
    code = "import os, tests.support.lab as l; print(l.Lab().up(1).name, flush=True); os._exit(0)"
    name = subprocess.check_output([sys.executable, "-c", code], cwd=lab.CHECKOUT, text=True).strip()
    lab.clear_abandoned()
    wait_until(lambda: name not in subprocess.check_output(["ip", "netns"], text=True))
    assert cluster.run("ssh", "node1", "true").returncode == 0


def test_a_name_that_is_taken_is_refused(cluster):
    with pytest.raises(FileExistsError):
        lab.Lab(cluster.lab.name).up(1)
    assert cluster.run("ssh", "node1", "true").returncode == 0
