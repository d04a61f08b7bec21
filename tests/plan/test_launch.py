import pytest

from tests.support.planning import configure, plan, processes

JOB = '[job]\nscript = "train.py"\n'


def test_ranks_follow_the_file_with_one_for_each_gpu_unless_it_says_otherwise(tmp_path):
    text = f"[hosts.z]\n[hosts.desk]\nprocs = 0\n[hosts.a]\ndevices = [1, 2]\n[hosts.m]\nprocs = 1\n{JOB}"
    plans = plan(configure(tmp_path, text), gpus=3)
    assert list(processes(plans)) == ["z:0", "z:1", "z:2", "a:3", "a:4", "m:5"]
    assert str(plans["m"].run.master) == "192.0.2.1:29501"


@pytest.mark.parametrize(
    ("program", "argv"),
    [
        ('script = "t.py"', ["/home/a/venv/bin/python", "t.py"]),
        ('script = "~/t.py"', ["/home/a/venv/bin/python", "/home/a/t.py"]),
        ('module = "pkg.t"', ["/home/a/venv/bin/python", "-m", "pkg.t"]),
        ('command = ["uv", "run", "t.py"]', ["/home/a/bin/uv", "run", "t.py"]),
    ],
)
@pytest.mark.parametrize("mode", ["", "[torchrun]"])
def test_a_rank_runs_by_absolute_path_with_its_arguments_untouched(tmp_path, program, argv, mode):
    config = configure(tmp_path, f'hosts = ["a"]\n[job]\n{program}\nargs = ["${{local_rank}} $(id)", 3]\n{mode}')
    assert list(processes(plan(config))["a:0"].argv) == [*argv, "${local_rank} $(id)", "3"]


def test_the_pythons_and_the_commands_folders_lead_path(tmp_path):
    plans = plan(configure(tmp_path, 'hosts = ["a"]\n[job]\ncommand = ["uv"]'))
    assert plans["a"].host.path_first == ("/home/a/venv/bin", "/home/a/bin")


def test_only_the_host_of_rank_0_watches_the_api(tmp_path):
    text = f"[hosts.desk]\nprocs = 0\n[hosts.a]\n[hosts.b]\n{JOB}[api]\nport = 8000\n[torchrun]"
    urls = {name: each.host.health_url for name, each in plan(configure(tmp_path, text)).items()}
    assert urls == {"desk": None, "a": "http://127.0.0.1:8000/health", "b": None}
