import pytest

from launcher.plan.torchrun import parse_endpoint
from tests.support.needs import need_module
from tests.support.planning import RUN, configure, plan, processes

PAIR = "[hosts.a]\n[hosts.b]\nprocs = 2\n"
DESK = "[hosts.desk]\nprocs = 0\n"


def planned(folder, hosts, settings="", job=""):
    text = f'{hosts}[job]\nname = "j"\nscript = "train.py"\n{job}\n[torchrun]\n{settings}'
    return processes(plan(configure(folder, text)))


def read_by_torchrun(process, monkeypatch):
    """The settings that torchrun's own parser makes of the planned command."""
    need_module("torch")
    from torch.distributed import run

    for name, value in {**process.env, **{name: f"{start}0" for name, start in process.per_attempt.items()}}.items():
        monkeypatch.setenv(name, value)
    arguments = run.parse_args(process.argv[3:])
    arguments.log_dir = None  # it would make the folder
    monkeypatch.setattr(run, "_get_logs_specs_class", lambda name: lambda **_: None)
    monkeypatch.setattr("torch.distributed.launcher.api.DefaultLogsSpecs", lambda: None)
    return run.config_from_args(arguments)[0]


def test_c10d_is_told_who_hosts_it_and_where_each_host_is(tmp_path, monkeypatch):
    found = planned(tmp_path, PAIR, job="max_restarts = 2")
    a, b = (read_by_torchrun(found[f"{host}:torchrun"], monkeypatch) for host in "ab")

    assert list(found) == ["a:torchrun", "a:0", "b:torchrun", "b:1", "b:2"]
    assert (a.rdzv_configs["is_host"], a.local_addr, a.nproc_per_node) == ("1", "192.0.2.1", 1)
    assert (b.rdzv_configs["is_host"], b.local_addr, b.nproc_per_node) == ("0", "192.0.2.2", 2)
    assert (b.rdzv_endpoint, b.run_id, b.min_nodes, b.max_nodes) == ("192.0.2.1:29400", f"j-{RUN}-0", 2, 2)
    assert b.max_restarts == 0  # the hub restarts a job of fixed size
    assert found["b:torchrun"].env["GLOO_SOCKET_IFNAME"] == "eth0"


def test_static_meets_at_the_master_and_does_not_count_a_coordinator(tmp_path, monkeypatch):
    found = planned(tmp_path, DESK + PAIR, 'rendezvous = "static"')
    b = read_by_torchrun(found["b:torchrun"], monkeypatch)
    assert (b.rdzv_endpoint, b.rdzv_configs["rank"], b.max_nodes) == ("192.0.2.2:29501", 1, 2)


@pytest.mark.parametrize(("hosts", "settings"), [(DESK + PAIR, ""), (PAIR, 'endpoint = "192.0.2.1:29400"')])
def test_no_agent_hosts_a_store_that_is_elsewhere(tmp_path, monkeypatch, hosts, settings):
    a = read_by_torchrun(planned(tmp_path, hosts, settings)["a:torchrun"], monkeypatch)
    assert (a.rdzv_configs["is_host"], a.rdzv_endpoint) == ("0", "192.0.2.1:29400")


@pytest.mark.parametrize(("job", "restarts"), [("", 3), ("max_restarts = 9", 9)])
def test_an_elastic_job_has_room_for_newcomers_and_restarts_to_spend(tmp_path, monkeypatch, job, restarts):
    a = read_by_torchrun(planned(tmp_path, PAIR, "min_hosts = 1", job)["a:torchrun"], monkeypatch)
    assert (a.min_nodes, a.max_nodes, a.max_restarts) == (1, 66, restarts)


def test_conf_has_the_last_word_and_timeout_counts_for_c10d_too(tmp_path, monkeypatch):
    found = planned(tmp_path, PAIR, "conf = { timeout = 1800, read_timeout = 7 }")
    conf = read_by_torchrun(found["a:torchrun"], monkeypatch).rdzv_configs
    assert (conf["join_timeout"], conf["read_timeout"]) == ("1800", "7")


def test_torchrun_outlasts_a_cut_and_a_slow_exit_that_the_job_allows(tmp_path, monkeypatch):
    found = planned(tmp_path, PAIR, 'rendezvous = "etcd-v2"', 'peer_timeout = "10m"\nstop_grace = "2m"')
    settings = read_by_torchrun(found["a:torchrun"], monkeypatch)
    assert int(settings.rdzv_configs["read_timeout"]) > 600 and settings.shutdown_timeout > 120


def test_etcd_starts_before_the_first_hosts_torchrun(tmp_path):
    found = planned(tmp_path, PAIR, 'rendezvous = "etcd"')
    assert list(found)[:2] == ["a:rendezvous", "a:torchrun"] and "b:rendezvous" not in found
    assert str(found["a:rendezvous"].ready) == "192.0.2.1:29400"


def test_a_coordinator_behind_a_forwarded_address_listens_on_its_own(tmp_path):
    argv = planned(tmp_path, f'{DESK}address = "203.0.113.7"\n{PAIR}', 'rendezvous = "etcd"')["desk:rendezvous"].argv
    assert "--listen-client-urls=http://192.0.2.1:29400" in argv
    assert "--advertise-client-urls=http://203.0.113.7:29400" in argv


@pytest.mark.parametrize(("text", "parts"), [("etcd.lan:1", ("etcd.lan", 1)), ("[2001:db8::1]:2", ("2001:db8::1", 2))])
def test_an_endpoint_is_passed_on_as_it_was_written(text, parts):
    assert parse_endpoint(text) == parts and str(parse_endpoint(text)) == text
