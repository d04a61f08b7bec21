import pytest

from launcher.config.model import Program
from launcher.plan.join import pair, plan_join, program_of
from tests.support.planning import RUN, configure, facts, plan, processes

STARTED = """
    [hosts.a]
    [hosts.b]
    procs = 2
    script = "other.py"
    [job]
    script = "train.py"
    args = ["--lr", 3]
    [torchrun]
    min_hosts = 1
    conf = { read_timeout = 7 }
"""


def joined(folder, text_by_now, name):
    live = plan(configure(folder, STARTED))
    config = configure(folder, text_by_now)
    newcomer = next(host for host in config.hosts if host.name == name)
    both = pair(config, config.hosts[0], live["a"], newcomer, live.get(name))
    return {name: plan_join(both, facts(both), live["a"])}


def test_a_new_host_runs_what_the_job_was_started_with_whatever_the_file_says_by_now(tmp_path):
    plans = joined(tmp_path, 'hosts = ["a", "b", "c"]\n[job]\nscript = "new.py"\n[torchrun]\nrendezvous = "etcd"', "c")
    torchrun, worker = processes(plans).values()

    assert worker.argv == ("/home/c/venv/bin/python", "train.py", "--lr", "3")
    assert {"--rdzv-backend=c10d", "--rdzv-endpoint=192.0.2.1:29400"} <= set(torchrun.argv)
    (conf,) = [word for word in torchrun.argv if word.startswith("--rdzv-conf=")]
    assert "is_host=0" in conf and "read_timeout=7" in conf
    assert (plans["c"].run.run, plans["c"].run.hub_host, plans["c"].run.token) == (RUN, "a", "token")


def test_a_host_that_comes_back_runs_what_it_ran_before(tmp_path):
    _, *workers = processes(joined(tmp_path, 'hosts = ["a", "b"]', "b")).values()
    assert [worker.argv[1:] for worker in workers] == [("other.py", "--lr", "3")] * 2


def test_a_new_host_with_a_program_of_its_own_keeps_it(tmp_path):
    _, worker = processes(
        joined(tmp_path, '[hosts.a]\n[hosts.c]\nmodule = "own"\n[job]\nscript = "t.py"', "c")
    ).values()
    assert worker.argv[1:] == ("-m", "own")


@pytest.mark.parametrize(
    ("argv", "program"),
    [
        (("/home/a/venv/bin/python", "-m", "pkg", "x"), Program(module="pkg", args=("x",))),
        (("/home/a/venv/bin/python", "-O", "t.py"), Program(command=("python", "-O", "t.py"))),
        (("/home/a/work/bin/go.sh", "x"), Program(command=("./bin/go.sh", "x"))),
        (("/home/a/.local/bin/uv", "run"), Program(command=("uv", "run"))),
    ],
)
def test_paths_that_hold_only_on_another_host_are_not_carried_over(tmp_path, argv, program):
    live = plan(configure(tmp_path, STARTED))["a"]
    torchrun, worker = live.host.processes
    assert (
        program_of(live._replace(host=live.host._replace(processes=(torchrun, worker._replace(argv=argv))))) == program
    )
