"""Scripts whose idea of the process group differs from the launch's, with the real torch."""

import pytest

from tests.support.jobs import ONE_THREAD

HEAD = "import os, time, torch, torch.distributed as dist\n"
TORCHRUN = "torchrun {} --nproc-per-node {} t.py\n"


@pytest.fixture(scope="module")
def launch(make_cluster):
    cluster = make_cluster(2)

    def launch(lines, *words, wrapper="", job=""):
        hosts = cluster.hosts_file(f"{ONE_THREAD}[job]\n{job}")
        project = cluster.project({"t.py": HEAD + "\n".join(lines), "go.sh": wrapper, "hosts.toml": hosts})
        result = cluster.ddpctl(*words, cwd=project, timeout=280)
        cluster.ddpctl("stop", cwd=project, check=True)
        return result

    launch.cluster = cluster
    return launch


def test_a_script_that_looks_for_rank_0_on_localhost_fails_and_is_not_restarted(launch):
    assert launch.cluster.lab  # hosts with a loopback interface each
    lines = ["os.environ.update(MASTER_ADDR='localhost', MASTER_PORT='12355')", "dist.init_process_group('gloo')"]
    result = launch(lines, "run", "t.py", job="max_restarts = 1")
    assert result.returncode == 1 and "node2 looks for rank 0 at localhost" in result.stderr, result
    assert "(gloo, world size 2, on localhost:12355) at t.py:3" in result.stderr and "restart" not in result.stderr


def test_workers_that_each_host_spawns_for_itself_are_separate_worlds(launch):
    lines = [
        "def work(_):",
        "    dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)",
        "if __name__ == '__main__': torch.multiprocessing.spawn(work)",
    ]
    result = launch(lines, "run", "t.py")
    assert result.returncode == 1 and "split into separate worlds" in result.stderr and "t.py:3" in result.stderr, (
        result
    )


@pytest.mark.long
def test_a_wrapper_with_a_standalone_torchrun_is_separate_worlds_unless_that_is_meant(launch):
    lines, wrapper = ["dist.init_process_group('gloo')"], TORCHRUN.format("--standalone", 1)
    assert "split into separate worlds" in launch(lines, "run", "go.sh", wrapper=wrapper).stderr
    assert launch(lines, "run", "--env", "DDPCTL_GROUP_CHECK=off", "go.sh", wrapper=wrapper).returncode == 0


def test_uneven_data_is_named_with_the_line_of_each_rank(launch):
    lines = [
        "dist.init_process_group('gloo')",
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))",
        "for _ in range(3 + dist.get_rank()): model(torch.ones(2)).sum().backward()",
        "dist.barrier()",
    ]
    cause = launch(lines, "run", "--json", "t.py").json()["cause"]
    assert cause["frames"] == [
        "rank 0 on node1: barrier at t.py:5",
        "rank 1 on node2: all_reduce of 6 elements at t.py:4",
    ]
    assert "uneven data" in cause["remedy"]


def test_tensors_of_different_sizes_are_named_in_gloos_words(launch):
    lines = [
        "dist.init_process_group('gloo')",
        "if dist.get_rank(): dist.all_reduce(torch.ones(10))",
        "else: dist.all_reduce(torch.ones(1000))",
    ]
    cause = launch(lines, "run", "--json", "t.py").json()["cause"]
    assert "op.preamble.length <= op.nbytes" in cause["summary"] and "different sizes" in cause["remedy"]
    assert [frame[:27] for frame in cause["frames"]] == ['rank 0: File "t.py", line 4', 'rank 1: File "t.py", line 3']


@pytest.mark.long
def test_a_bare_torchrun_spans_the_hosts_and_its_failed_worker_is_the_cause(launch):
    lines = [
        "dist.init_process_group('gloo'); dist.barrier()",
        "if dist.get_rank() == 3: raise ValueError('no rows')",
        "dist.barrier()",
    ]
    cause = launch(lines, "run", "--json", "go.sh", wrapper=TORCHRUN.format("", 2)).json()["cause"]
    assert (cause["host"], cause["summary"]) == ("node2", "ValueError: no rows")
    assert cause["headline"].startswith("rank 3 on node2") and 'File "t.py", line 3' in cause["frames"][0]
