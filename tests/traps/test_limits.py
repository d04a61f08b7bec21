"""Limits, /dev/shm, logind, GPUs in use and shared homes."""

import pytest

from tests.support import nvidia, setups
from tests.support.setups import at_login, doctor, finding, plain_project, seen

NVIDIA_SMI = nvidia.program([nvidia.card(0), nvidia.card(1, free=41000, busy=97)], [nvidia.app(4312, 1, 40000)])


@pytest.fixture(scope="module")
def report(make_cluster):
    """node1 is sound. The faults of the others do not hide each other, so one doctor sees them all."""
    cluster = make_cluster(3)
    cluster.on(2, "mount -o remount,size=64m /dev/shm", root=True)
    cluster.on(2, "mkdir /tmp/full; mount -t tmpfs -o size=1m none /tmp/full", root=True)
    cluster.on(2, "cat /dev/zero > /tmp/full/filler", check=False)
    # A /dev of its own, with the file that an InfiniBand card brings.
    own_dev = "mount -t tmpfs none /run/d; cp -a /dev/null /dev/zero /dev/urandom /run/d; mkdir /run/d/shm"
    card = "mkdir /run/d/infiniband; touch /run/d/infiniband/uverbs0; mount --bind /run/d /dev"
    cluster.on(3, f"set -e; mkdir /run/d; {own_dev}; {card}; mount -t tmpfs none /dev/shm", root=True)
    at_login(cluster, 3, "ulimit -l 64; ulimit -n 1024; PATH=~/bin:$PATH")
    cluster.on(3, "mkdir bin; cat > bin/nvidia-smi; chmod +x bin/nvidia-smi", input=NVIDIA_SMI)
    logind = "mkdir -p /run/systemd/seats /run/systemd/logind.conf.d; cat > /run/systemd/logind.conf.d/site.conf"
    cluster.on(3, logind, root=True, input="[Login]\nKillUserProcesses=yes\nRemoveIPC=yes\n")
    hosts = '[hosts.node1]\n[hosts.node2]\nworkdir = "/tmp/full/job"\n[hosts.node3]'
    return doctor(cluster, plain_project(cluster, hosts=hosts))


@pytest.mark.parametrize(
    ("host", "severity", "message", "remedy"),
    [
        ("node2", "warning", "/dev/shm holds only 67.1 MB", "remount,size="),
        ("node2", "error", "the disk of /tmp/full/job is full", "workdir"),
        ("node3", "warning", "InfiniBand, but a memlock limit of 65.5 kB", "memlock unlimited"),
        ("node3", "warning", "hard limit on open files is 1024", "nofile"),
        ("node3", "warning", "KillUserProcesses=yes", "loginctl enable-linger"),
        ("node3", "warning", "RemoveIPC=yes", "loginctl enable-linger"),
        ("node3", "warning", "GPU 1 is in use by pid 4312 (41.9 GB)", "devices"),
    ],
)
def test_doctor_names_the_fault_on_that_host_alone(report, host, severity, message, remedy):
    found = finding(report, message)
    assert (found["hosts"], found["severity"]) == ([host], severity)
    assert remedy in found["remedy"]


def test_a_low_soft_limit_on_open_files_is_raised(make_cluster):
    cluster = make_cluster(1)
    at_login(cluster, 1, "ulimit -n 4096; ulimit -Sn 256")
    script = "import resource; print('saw', list(resource.getrlimit(resource.RLIMIT_NOFILE)))"
    assert seen(cluster.ddpctl("run", cwd=plain_project(cluster, script=script)))["node1"] == [4096, 4096]


@pytest.fixture(scope="module")
def shared(make_cluster):
    cluster = make_cluster(3, shared_home=True)
    setups.give_uv(cluster, 1)
    return cluster


def test_hosts_that_share_a_home_keep_their_own_state_and_install_and_set_up_once(shared):
    job = 'requirements = "requirements.txt"\nsetup = ["sh", "-c", "echo once >> ~/setups"]'
    files = {"requirements.txt": "--no-index\n--find-links wheels\nalpha"}
    project = plain_project(shared, job=job, script=setups.SHOW + "    import alpha\n", files=files)
    setups.wheel(project / "wheels", "alpha")
    result = shared.ddpctl("run", cwd=project)
    assert {host: rank["env"]["RANK"] for host, rank in seen(result).items()} == dict(
        zip(shared.hosts, "012", strict=True)
    )
    assert "files to 1 host" in result.stderr
    assert "installed requirements.txt on 1 host" in result.stderr
    assert (shared.home(1) / "setups").read_text() == "once\n"
    assert sorted(path.name for path in (shared.home(1) / ".ddpctl/jobs" / project.name).iterdir()) == shared.hosts
    seen(shared.ddpctl("run", cwd=project))
    assert (shared.home(1) / "setups").read_text() == "once\nonce\n"


def test_a_setup_that_fails_on_a_shared_home_is_tried_once_and_fails_for_all(shared):
    result = shared.ddpctl("run", cwd=plain_project(shared, job='setup = ["sh", "-c", "echo once >> ~/tries; exit 1"]'))
    assert "node[1-3]: setup (sh -c 'echo once" in result.stderr
    assert (shared.home(1) / "tries").read_text() == "once\n"
