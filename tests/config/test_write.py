import random

from launcher.config.model import Host, Job, Program
from launcher.config.write import render

TEXTS = ["C:\\x64\\new", ",", "it's", 'say "hi"', "é😀", "a\nb", "\x7f", "\\u0041", "# no", "'\\'", ""]


def test_hosts_that_agree_are_one_line_and_their_settings_are_defaults():
    hosts = [Host("a", "ml@a", python="C:\\x64\\python.exe"), Host("local", "local", python="C:\\x64\\python.exe")]
    assert render(hosts, Job("", Program("train.py"), requirements="requirements.txt")) == (
        'hosts = ["ml@a", "local"]\n\n'
        "[defaults]\npython = 'C:\\x64\\python.exe'\n\n"
        '[job]\nscript = "train.py"\nrequirements = "requirements.txt"\n'
    )


def test_what_is_written_loads_back_unchanged(loaded):
    rng = random.Random(0)
    for _ in range(200):
        program = Program("train.py", args=tuple(rng.sample(TEXTS, 2)))
        job = Job("resnet", program, {"A": rng.choice(TEXTS)}, stop_grace=rng.choice([0.5, 10.0]))
        hosts = tuple(
            Host(
                name,
                rng.choice([name, f"ml@{name}", "local"]),
                rng.choice([program, program, Program(command=("uv", ","))]),
                workdir=rng.choice([None, "C:\\x64\\new"]),
                procs=rng.choice([None, 1]),
                devices=rng.choice([None, (), (0, 1)]),
                env={**job.env, **rng.choice([{}, {"A": "own"}, {"B": rng.choice(TEXTS)}])},
            )
            for name in rng.sample(["z", "mini1.local", "10.0.0.1", "a"], rng.randint(1, 3))
        )
        config = loaded(render(hosts, job).encode())
        assert (config.hosts, config.job) == (hosts, job)
