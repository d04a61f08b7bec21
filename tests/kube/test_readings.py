"""Reading what a cluster reports. The objects here are written to the documented format."""

import json
import random

import pytest

from launcher.contract.history import Exited
from launcher.contract.pods import REPORT_LIMIT, Outcome, PodReport, PodSettings, decode
from launcher.contract.records import to_data
from launcher.kube import capacity
from launcher.kube.logs import Cursor, parse
from launcher.kube.names import INDEX
from launcher.kube.snapshot import Pod, Snapshot, unix_time
from launcher.kube.status import describe

NOON = "2026-01-01T12:00:00Z"
SETTINGS = PodSettings("train", 2, 2, 29501, 29502, 1800, 10, 60)


def pod(index, phase="Failed", report=None, status=None, **ended):
    ended = {"exitCode": 80, "message": report.encode().decode() if report else "", **ended}
    containers = [{"name": "main", "state": {"terminated": ended} if phase == "Failed" else {"running": {"a": 1}}}]
    return Pod(
        {
            "metadata": {"name": f"train-{index}-x", "annotations": {INDEX: str(index)}},
            "spec": {"nodeName": f"node{index}", "containers": [{"name": "main"}]},
            "status": {"phase": phase, "containerStatuses": containers, **(status or {})},
        }
    )


def status_of(*pods, condition="Failed", message="", later=0):
    env = [{"name": "DDPCTL_POD", "value": json.dumps(to_data(SETTINGS))}]
    job = {
        "metadata": {"uid": "0123456789", "creationTimestamp": NOON},
        "spec": {"template": {"spec": {"containers": [{"env": env}]}}},
        "status": {
            "conditions": [{"type": condition, "status": "True", "lastTransitionTime": NOON, "message": message}]
        },
    }
    return describe("train", Snapshot(job, pods, unix_time(NOON) + later), {}, lambda path: False)


@pytest.mark.parametrize(
    ("dead", "summary", "remedy"),
    [
        ({"status": {"reason": "Evicted", "message": "low on memory"}}, "Evicted: low on memory", "max_restarts"),
        ({"reason": "StartError", "message": 'exec: "python3": not found'}, "StartError: exec", "`python`"),
        ({"reason": "Error", "message": "Traceback\nSyntaxError: bad\n"}, "Error: SyntaxError: bad", "max_restarts"),
    ],
)
def test_a_dead_pod_is_the_cause_in_kubernetes_own_words(dead, summary, remedy):
    cause = status_of(pod(0, report=PodReport(Outcome("lost", (1,)))), pod(1, **dead)).cause
    assert cause.host == "train-1" and cause.summary.startswith(summary) and remedy in cause.remedy


def test_a_rank_that_alone_was_killed_for_memory_is_named_with_its_own_code():
    report = PodReport(Outcome("failed", (1,)), 0, (Exited(1.0, "3", 137, "SIGKILL"),))
    cause = status_of(pod(1, report=report, reason="OOMKilled")).cause
    assert (cause.rank, cause.exit_code) == (3, 137) and "OOMKilled" in cause.summary


def test_a_deleted_pod_is_found_from_the_jobs_own_account():
    said = "Pod default/train-1-abcde has condition DisruptionTarget matching FailJob rule at index 2"
    assert status_of(message=said).cause.headline == "train-1 was lost"


def test_a_job_does_not_wait_for_ever_for_a_pod_on_a_dead_node():
    pods = pod(0, report=PodReport(Outcome("lost", (1,)))), pod(1, "Running")
    assert status_of(*pods, condition="FailureTarget").state == "stopping"
    status = status_of(*pods, condition="FailureTarget", later=100)
    assert (status.state, status.hosts[1].state, status.cause.host) == ("failed", "unreachable", "train-1")


def test_a_report_of_many_noisy_ranks_fits_and_keeps_the_culprits_last_words():
    rng = random.Random(0)
    exits = tuple(Exited(1.0, str(rank), 1, stderr=f"{rng.randbytes(4000).hex()}\nError {rank}é") for rank in range(8))
    encoded = PodReport(Outcome("failed", (0,)), 2, exits).encode()
    report = decode(encoded.decode())
    assert len(encoded) <= REPORT_LIMIT and report.attempt == 2 and report.exits[0].stderr.endswith("\nError 0é")


def test_a_stream_that_breaks_anywhere_loses_and_repeats_no_line():
    rng = random.Random(0)
    for _ in range(200):
        times = sorted(rng.choices(range(30), k=25))
        log = parse("".join(f"2026-01-01T12:00:0{t / 10}Z [0] {n}\n" for n, t in enumerate(times)), "host")
        cursor, got = Cursor(), []
        for end in (*sorted(rng.choices(range(26), k=3)), 25):
            second = "".join(cursor.resume()).partition("=")[2][:19]
            got += cursor.fresh(line for line in log[:end] if line.stamp >= second)
        assert got == log


@pytest.mark.parametrize(
    ("spec", "tolerations", "barred"),
    [
        ({"unschedulable": True}, [], "cordoned"),
        ({"taints": [{"key": "team", "value": "a", "effect": "NoSchedule"}]}, [{"key": "team"}], "tainted with team"),
        ({"taints": [{"key": "team", "value": "a", "effect": "NoSchedule"}]}, [{"key": "team", "value": "a"}], None),
        ({"taints": [{"key": "team", "effect": "NoExecute"}]}, [{"operator": "Exists"}], None),
        ({"taints": [{"key": "team", "effect": "PreferNoSchedule"}]}, [], None),
    ],
)
def test_gpus_count_only_on_nodes_that_would_take_the_pods(spec, tolerations, barred):
    status = {"allocatable": {"gpu": "8"}, "conditions": [{"type": "Ready", "status": "True"}]}
    node = {"metadata": {"name": "n"}, "spec": spec, "status": status}
    job = {"metadata": {"name": "j", "namespace": "d"}, "spec": {"template": {"spec": {"tolerations": tolerations}}}}
    assert capacity.survey([node], [], job, "gpu") == [capacity.Node("n", 8, 8, barred)]
