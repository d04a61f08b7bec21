import json
from dataclasses import replace

import pytest

from launcher.config.hostfiles import read_hostfile
from launcher.config.model import Job, Program
from launcher.config.write import render
from launcher.plan.launch import plan_hosts, plan_run
from launcher.plan.variables import for_host
from tests.support.planning import RUN, configure, facts, plan, processes, survey

JOB = '[job]\nscript = "train.py"\n'
PAIR = f'hosts = ["a", "b"]\n{JOB}'


def file_named_by(plans, host, rank, variable):
    folder, _, name = processes(plans)[f"{host}:{rank}"].env[variable].rpartition("/")
    assert folder == f"/home/{host}/job/runs/{RUN}"
    return json.loads(plans[host].host.files[name])


def from_mlx_hostfile(folder, content):
    (folder / "hosts.json").write_text(json.dumps(content))
    return plan(configure(folder, render(read_hostfile(folder / "hosts.json"), Job("j", Program("train.py")))))


def test_a_rank_is_numbered_in_the_world_and_on_its_host_and_a_coordinator_is_not_counted(tmp_path):
    text = f"[hosts.desk]\nprocs = 0\n[hosts.a]\n[hosts.b]\nprocs = 3\n{JOB}max_restarts = 2\n[torchrun]"
    env = processes(plan(configure(tmp_path, text)))["b:2"].env
    expected = {
        **{"RANK": "2", "ROLE_RANK": "2", "LOCAL_RANK": "1", "GROUP_RANK": "1"},
        **{"WORLD_SIZE": "4", "ROLE_WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "3", "GROUP_WORLD_SIZE": "2"},
        **{"MASTER_ADDR": "192.0.2.2", "MASTER_PORT": "29501", "TORCHELASTIC_MAX_RESTARTS": "2"},
    }
    assert env.items() >= expected.items()


def test_gloo_and_nccl_get_the_proved_interface_and_the_chosen_gpus(tmp_path):
    env = processes(plan(configure(tmp_path, f"{PAIR}[defaults]\ndevices = [3, 1]"), gpus=4))["b:3"].env
    assert (env["GLOO_SOCKET_IFNAME"], env["NCCL_SOCKET_IFNAME"]) == ("eth0", "=eth0")
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == ("3,1", "PCI_BUS_ID")


def test_a_server_numbers_its_gpus_as_nvidia_smi_does(tmp_path):
    config = configure(tmp_path, 'hosts = ["a"]\n[serve]\nmodel = "m"')
    found = replace(facts(config, gpus=1), shipped={"a": ("launcher.serve.main",)})
    plans = plan_hosts(config, found, plan_run(config, found, RUN, "token", 0.0))
    assert processes(plans)["a:0"].env["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


@pytest.mark.parametrize(("visible", "procs"), [("3,1", 2), ("GPU-a1b2", 1), ("", 1), ("-1", 1)])
def test_only_the_gpus_that_env_leaves_visible_get_a_rank(tmp_path, visible, procs):
    config = configure(tmp_path, f'{PAIR}env = {{ CUDA_VISIBLE_DEVICES = "{visible}" }}')
    assert plan(config, gpus=4)["a"].run.procs == {"a": procs, "b": procs}


@pytest.mark.parametrize(
    ("setting", "about", "torch", "value"),
    [
        ("", {}, "2.13.0+cpu", "true"),
        ("", {"family": "windows"}, "2.13.0", "true"),
        ("", {}, "2.13.0+cu130", "true"),
        ("", {"gpus": 1}, "2.13.0+cu130", None),
        ("", {}, "2.13.0+rocm7.1", None),
        ("", {}, "unknown", None),
        ("", {"family": "darwin"}, "2.13.0", None),
        ("devices = []", {"family": "darwin"}, "2.13.0", "true"),
        ("devices = []", {"gpus": 1}, "2.13.0", "true"),
        ("devices = [0]", {}, "2.13.0", None),
        ('env = { ACCELERATE_USE_CPU = "false" }', {}, "2.13.0+cpu", "false"),
    ],
)
def test_accelerate_is_sent_to_the_cpu_only_where_there_is_nothing_else(tmp_path, setting, about, torch, value):
    config = configure(tmp_path, f"{PAIR}[defaults]\n{setting}")
    found = survey(config, config.hosts[0], "192.0.2.1", **about)
    found.python.packages["torch"] = torch
    assert for_host(config.hosts[0], found, None).get("ACCELERATE_USE_CPU") == value


def test_the_hosts_file_may_replace_an_interface_or_have_it_unset(tmp_path):
    plans = plan(configure(tmp_path, f'{PAIR}env = {{ GLOO_SOCKET_IFNAME = "ib0", NCCL_SOCKET_IFNAME = "" }}'))
    env = processes(plans)["a:0"].env
    assert env["GLOO_SOCKET_IFNAME"] == "ib0"
    assert "NCCL_SOCKET_IFNAME" not in env and "NCCL_SOCKET_IFNAME" in plans["a"].host.unset


@pytest.mark.parametrize(("about", "threads"), [({}, None), ({"gpus": 2}, "1"), ({"machine": "shared"}, "1")])
def test_ranks_that_share_a_machine_get_one_thread_each(tmp_path, about, threads):
    assert plan(configure(tmp_path, PAIR), **about)["a"].host.defaults.get("OMP_NUM_THREADS") == threads


def test_windows_ranks_do_without_libuv(tmp_path):
    assert processes(plan(configure(tmp_path, PAIR), family="windows"))["a:0"].env["USE_LIBUV"] == "0"


def test_the_mlx_ring_has_a_port_for_each_rank(tmp_path):
    plans = plan(configure(tmp_path, f"[hosts.a]\nprocs = 2\n[hosts.b]\n{JOB}"))
    ring = [["192.0.2.1:30100"], ["192.0.2.1:30101"], ["192.0.2.2:30100"]]
    assert file_named_by(plans, "a", 1, "MLX_HOSTFILE") == file_named_by(plans, "b", 2, "MLX_HOSTFILE") == ring
    assert [process.env["MLX_RANK"] for process in processes(plans).values()] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("text", "about"),
    [(f'hosts = ["a"]\n{JOB}', {}), (PAIR, {"prefix": "2001:db8::"}), (f"{PAIR}[torchrun]\nmin_hosts = 1", {})],
    ids=["one rank", "IPv6", "elastic"],
)
def test_there_is_no_ring_where_mlx_could_not_form_one(tmp_path, text, about):
    env = processes(plan(configure(tmp_path, text), **about))["a:0"].env
    assert not [name for name in env if name.startswith("MLX_")]


def test_a_ring_hostfile_of_mlx_launch_carries_over_with_its_env(tmp_path):
    hosts = [{"ssh": "b", "ips": ["198.51.100.2"], "rdma": [None, "rdma_en2"]}, {"ssh": "a", "ips": ["198.51.100.1"]}]
    plans = from_mlx_hostfile(tmp_path, {"backend": "ring", "envs": ["MLX_METAL_FAST_SYNCH=1"], "hosts": hosts})

    assert file_named_by(plans, "a", 1, "MLX_HOSTFILE") == [["198.51.100.2:30100"], ["198.51.100.1:30100"]]
    for process in processes(plans).values():
        assert process.env["MLX_METAL_FAST_SYNCH"] == "1" and "MLX_IBV_DEVICES" not in process.env


@pytest.mark.parametrize(("backend", "ring"), [("jaccl", None), ("jaccl-ring", "1")])
def test_a_jaccl_hostfile_of_mlx_launch_carries_over_with_its_env(tmp_path, backend, ring):
    matrix = [
        [None, "rdma_en2", ["rdma_en3", "rdma_en4"]],
        ["rdma_en5", None, "rdma_en3"],
        [["rdma_en2", "rdma_en4"], "rdma_en3", None],
    ]
    hosts = [{"ssh": name, "ips": [], "rdma": row} for name, row in zip("abc", matrix, strict=True)]
    hosts[0]["ips"] = ["198.51.100.1"]
    plans = from_mlx_hostfile(tmp_path, {"backend": backend, "envs": ["MLX_METAL_FAST_SYNCH=1"], "hosts": hosts})

    for rank, host in enumerate("abc"):
        env = processes(plans)[f"{host}:{rank}"].env
        assert file_named_by(plans, host, rank, "MLX_IBV_DEVICES") == matrix
        assert (env["MLX_RANK"], env["MLX_JACCL_COORDINATOR"]) == (str(rank), "198.51.100.1:30100")
        assert (env["MLX_METAL_FAST_SYNCH"], env.get("MLX_JACCL_RING")) == ("1", ring)
        assert "MLX_HOSTFILE" not in env and "MLX_HOSTFILE" in plans[host].host.unset
