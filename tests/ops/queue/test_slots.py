"""The queue and sweeps on `local` hosts with no GPU, where `procs` is the number of slots."""

import json
import os
import signal

import pytest

from launcher import Cluster, ConfigError
from tests.support.jobs import REPORT, reports
from tests.support.queue import HOLD, SlotProject
from tests.support.waiting import wait_until

TRIAL = """
    import os, sys
    open(os.path.join(os.environ["DDPCTL_OUT"], "result"), "w").write(" ".join(sys.argv[1:]))
    print("score", sys.argv[1])
    if sys.argv[1:] == ["2", "x=$(a b)"]:
        raise ValueError("diverged")
"""


@pytest.mark.slow
def test_gpus_takes_the_fewest_hosts_and_nothing_is_left_in_the_shared_folder(tmp_path):
    ddpctl = SlotProject(tmp_path, {"job.py": REPORT}, "[defaults]\nprocs = 2", hosts=3)

    ranks = reports(ddpctl("run", "--gpus", 3, "job.py"))

    assert [(ranks[rank]["env"]["LOCAL_RANK"], ranks[rank]["env"]["WORLD_SIZE"]) for rank in range(3)] == [
        ("0", "3"),
        ("1", "3"),
        ("0", "3"),
    ]
    assert [host["state"] for host in ddpctl.status()["hosts"]] == ["succeeded"] * 2
    assert not ddpctl.claims.exists() and sorted(os.listdir(ddpctl.path)) == ["hosts.toml", "job.py"]


@pytest.mark.slow
def test_a_queued_run_says_why_it_waits_can_be_stopped_and_keeps_its_code(tmp_path):
    files = {"hold.py": HOLD, "job.py": "print('old', open('data/x').read())", "data/x": "rows", ".gitignore": "data/"}
    ddpctl = SlotProject(tmp_path, files)
    ddpctl("start", "--name", "first", "hold.py", tmp_path / "go", check=True)

    refused = ddpctl("run", "--gpus", 1, "job.py")
    assert refused.returncode == 3 and "in use by job first" in refused.stderr and "--wait" in refused.stderr, refused
    assert ddpctl.status()["state"] == "none"
    for name in ("second", "third"):
        assert ddpctl("start", "--name", name, "--gpus", 1, "--wait", "--json", "job.py").json()["state"] == "queued"
    ddpctl.write({"job.py": "print('new')"})

    jobs = ddpctl("jobs", "--json").json()["jobs"]
    assert [(job["job"], job["state"]) for job in jobs] == [
        ("first", "running"),
        ("second", "queued"),
        ("third", "queued"),
    ]
    assert "slot 0 is in use by job first" in jobs[1]["notes"][0] and "1 run ahead" in jobs[2]["notes"][0]
    assert [each["job"] for each in ddpctl("top", "--json").json()["queue"]] == ["second", "third"]
    ddpctl("stop", "--name", "second", check=True)
    (tmp_path / "go").touch()

    assert [ddpctl.ended(name)["state"] for name in ("first", "second", "third")] == [
        "succeeded",
        "stopped",
        "succeeded",
    ]
    assert ddpctl("logs", "--name", "third").stdout.endswith(":0] old rows\n")


@pytest.mark.slow
def test_a_killed_supervisor_releases_its_claim_to_a_run_that_is_attached(tmp_path):
    ddpctl = SlotProject(tmp_path, {"hold.py": HOLD, "job.py": "print('ran')"}, hosts=1)
    ddpctl("start", "--name", "first", "hold.py", tmp_path / "never", check=True)
    with ddpctl.popen("run", "--wait", "job.py") as second:
        assert any("queued: local: 0 slots free; slot 0 is in use by job first" in line for line in second.stderr)
        (journal,) = tmp_path.glob("state/jobs/first/*/runs/*/events.jsonl")
        os.kill(json.loads(journal.read_text().splitlines()[0])["supervisor"]["pid"], signal.SIGKILL)
        assert second.communicate(timeout=60)[0] == "[local:0] ran\n" and second.returncode == 0
    ddpctl("stop", "--name", "first", check=True)


@pytest.mark.slow
def test_a_sweep_goes_on_after_a_failure_and_keeps_its_trials_apart(tmp_path):
    told = tmp_path / "told"
    ddpctl = SlotProject(
        tmp_path, {"job.py": TRIAL}, f'[job]\nshared = ["saved"]\non_exit = ["sh", "-c", "cat >> {told}"]'
    )

    ddpctl("sweep", "--set", "lr=1, 2, 3", "--set", 'x=$(a b),"{lr},"', "job.py", "{lr}", "x={x}", check=True)

    status = ddpctl.ended()
    trials = status["trials"]
    assert [trial["values"] for trial in trials] == [{"lr": lr, "x": x} for lr in "123" for x in ("$(a b)", "{lr},")]
    assert [trial["exit_code"] for trial in trials] == [0, 0, 1, 0, 0, 0] and status["state"] == "failed"
    assert trials[2]["cause"]["summary"] == "ValueError: diverged" and trials[5]["last_line"] == "score 3"
    assert len({trial["host"] for trial in trials}) == 2
    assert "ValueError: diverged" in ddpctl("status").stdout
    assert "choose from 0 to 5" in ddpctl("logs", "--trial", 6).stderr
    assert "choose a trial with --trial" in ddpctl("logs", "--rank", 0).stderr
    assert ddpctl("logs", "--trial", 5).stdout == f"[{trials[5]['host']}:trial5] score 3\n"
    results = [(ddpctl.path / "ddpctl-out" / status["run"] / str(n) / "result").read_text() for n in range(6)]
    assert results == [f"{lr} x={x}" for lr in "123" for x in ("$(a b)", "{lr},")]
    assert [trial["exit_code"] for trial in json.loads(told.read_text())["trials"]] == [0, 0, 1, 0, 0, 0]


@pytest.mark.slow
def test_stop_ends_a_sweeps_trials_and_starts_no_more(tmp_path):
    ddpctl = SlotProject(tmp_path, {"hold.py": HOLD})
    ddpctl("sweep", "--set", "n=1,2,3,4", "hold.py", "never{n}", check=True)
    wait_until(lambda: [trial["state"] for trial in ddpctl.status()["trials"]] == ["running"] * 2 + ["queued"] * 2)

    assert "is a sweep" in ddpctl("stacks").stderr
    too_large = ddpctl("start", "--replace", "--gpus", 3, "hold.py", "never")
    assert too_large.returncode == 3 and ddpctl.status()["state"] == "running", too_large

    ddpctl("stop", check=True)

    status = ddpctl.status()
    assert {status["state"], *(trial["state"] for trial in status["trials"])} == {"stopped"}
    assert [trial["host"] for trial in status["trials"][2:]] == [None, None]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("run --gpus 3 --wait job.py", 3, "asks for 3 slots, but the hosts have 2"),
        ("sweep --gpus 2 --set a=1 job.py {a}", 3, "2 slots on one host, but the largest has 1"),
        ("sweep --set a=1 job.py {a} {b}", 2, "{b}, but no --set gives its values"),
        ("sweep --set a=1 job.py", 2, "no argument has {a}"),
        ("sweep --set a job.py {a}", 2, "--set a has no values"),
        ("sweep --set a=1,2, job.py {a}", 2, "--set a has an empty value"),
        ("sweep --set a=[1,2],[3,4] job.py {a}", 2, "--set a has a comma inside [ ]"),
        (
            f"sweep --set a={'1,' * 40}1 --set b={'1,' * 40}1 job.py {{a}}{{b}}",
            2,
            "1,681 trials, and the limit is 1,000",
        ),
    ],
    ids=range(8),
)
def test_an_impossible_request_is_refused(tmp_path, words, code, message):
    result = SlotProject(tmp_path, {"job.py": ""})(*words.split())
    assert result.returncode == code and message in result.stderr, result
    assert not (tmp_path / "state/jobs").exists() and not (tmp_path / "job/.ddpctl").exists()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ('[job]\nmax_restarts = 1\non_lost_host = "wait"', 'on_lost_host = "wait"'),
        ("[torchrun]", "[torchrun]"),
        ("[api]\nport = 8000", "[api]"),
        ('[serve]\nmodel = "org/model"', "[serve]"),
    ],
)
def test_a_job_that_needs_fixed_hosts_is_not_queued(tmp_path, settings, named):
    script = [] if named == "[serve]" else ["job.py"]
    result = SlotProject(tmp_path, {"job.py": ""}, settings)("start", "--wait", *script)
    assert result.returncode == 2 and f"a job with {named} needs hosts that are known" in result.stderr, result


@pytest.mark.parametrize(
    ("verb", "remedy"),
    [
        (lambda cluster: cluster.start(gpus=2), "Kueue"),
        (lambda cluster: cluster.run(wait=True), "Kueue"),
        (lambda cluster: cluster.sweep({"a": [1]}), "--name"),
        (Cluster.jobs, "kubectl get jobs"),
        (Cluster.top, "kubectl top nodes"),
    ],
)
def test_on_kubernetes_the_refusal_says_what_to_use(tmp_path, verb, remedy):
    (tmp_path / "hosts.toml").write_text('[kubernetes]\nimage = "torch"\nnodes = 2\n[job]\ncommand = ["true"]')
    with Cluster(tmp_path / "hosts.toml") as cluster, pytest.raises(ConfigError) as refusal:
        verb(cluster)
    assert remedy in refusal.value.findings[0].remedy
