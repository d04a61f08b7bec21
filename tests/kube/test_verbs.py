"""What pods can do because they run the ordinary supervisor, and take the ordinary agent."""

import json
import os
import shutil
import signal

from tests.support.kubepod import IMAGE, IMAGE_WORKDIR
from tests.support.models import add_tokenizer, tiny_model
from tests.support.waiting import wait_until

SECRET = "s3cret\\with 'quotes'"
SILENT = """
    import os, time
    def stuck():
        time.sleep(600)
    open(f"result-{os.environ['RANK']}.txt", "w").write("done")
    print("working")
    stuck() if os.environ["RANK"] == "1" else time.sleep(600)
    """


def test_stacks_exec_and_pull_reach_the_pods_and_a_hang_is_reported(kube, job):
    project = job(SILENT, rest='secrets = ["TOKEN"]\nhang_after = "2s"')
    assert "is not running" in kube.ddpctl("stacks", cwd=project).stderr
    started = kube.ddpctl("start", "--verbose", cwd=project, env={"TOKEN": SECRET}, check=True)
    assert f"{project.name}-1: hub order: run (attempt 0)" in started.stderr and "hub" not in started.stdout
    pods = [f"{project.name}-0", f"{project.name}-1"]

    groups = kube.ddpctl("stacks", "--json", cwd=project, check=True).json()["stacks"]
    assert {tuple(group["ranks"]): group["stack"].endswith("in stuck") for group in groups} == {(0,): False, (1,): True}
    status = kube.ddpctl("status", "--json", cwd=project, check=True).json()
    assert (status["state"], status["hang"]) == ("running", groups)

    # The controller does not have the secret now: the pods do.
    code = "import os; print(os.getcwd(), os.environ['TOKEN'], len(os.environ['TOKEN']))"
    (result,) = kube.ddpctl("exec", "--json", "python", "-c", code, cwd=project, check=True).json()["results"]
    assert (result["hosts"], result["output"]) == (pods, f"/ddpctl/work *** {len(SECRET)}\n")

    kube.ddpctl("pull", "result-*", cwd=project, check=True)
    assert [(project / f"pulled/{pod}/result-{rank}.txt").read_text() for rank, pod in enumerate(pods)] == ["done"] * 2
    assert kube.ddpctl("runs", cwd=project).returncode == 2
    kube.ddpctl("stop", cwd=project, check=True)


def test_exec_starts_in_the_images_own_folder_and_names_a_missing_right(kube, job):
    program = 'command = ["python3", "-c", "print(1); import time; time.sleep(600)"]'
    hosts = f'[kubernetes]\nimage = "{IMAGE}"\ncode = "image"\nCONTEXT\n[job]\nname = "plain"\n{program}'
    files = {"hosts.toml": hosts.replace("CONTEXT", ""), "viewer.toml": hosts.replace("CONTEXT", 'context = "guest"')}
    project = job(files=files)
    kube.kubectl("apply", "-f", "-", input=kube.ddpctl("plan", cwd=project, check=True).stdout)
    wait_until(lambda: "[plain-0:0] 1" in kube.ddpctl("logs", cwd=project).stdout, "the rank", 120, 0.5)
    assert kube.ddpctl("exec", "pwd", cwd=project, check=True).stdout.split()[-1] == IMAGE_WORKDIR
    kube.kubectl("create", "rolebinding", "viewer", "--clusterrole=view", "--user=guest")
    try:
        refused = kube.ddpctl("stacks", "-c", "viewer.toml", cwd=project)
    finally:
        kube.kubectl("delete", "rolebinding", "viewer")
    assert refused.returncode == 3 and "the right to create pods/exec" in refused.stderr, refused
    kube.ddpctl("stop", cwd=project, check=True)


def test_on_hang_restarts_the_job_and_then_ends_it_with_the_rank_that_stands_apart(kube, job):
    project = job(SILENT, rest='hang_after = "3s"\non_hang = "restart"\nmax_restarts = 1')
    run = kube.ddpctl("run", "--json", "--nodes", "3", cwd=project)
    status, cause = run.json(), run.json()["cause"]
    assert (run.returncode, status["attempt"], cause["kind"], cause["rank"]) == (1, 1, "hang", 1), run
    assert cause["frames"][-1].endswith("in stuck") and [group["ranks"] for group in status["hang"]] == [[1], [0, 2]]
    assert [pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] for pod in kube.get("pods")] == [
        80
    ] * 3


def test_a_secret_in_an_exception_that_was_never_printed_stays_out_of_the_termination_message(kube, job):
    script = """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            try:
                raise KeyError(os.environ["TOKEN"])
            finally:
                dist.destroy_process_group()
                time.sleep(600)
        dist.all_reduce(torch.ones(1))
        """
    run = kube.ddpctl("run", "--json", cwd=job(script, rest='secrets = ["TOKEN"]'), env={"TOKEN": "s3cret\\one"})
    assert run.json()["cause"]["summary"] == "KeyError: '***'" and "s3cret" not in run.output, run


def test_a_deleted_pod_is_replaced_and_the_job_restarts_with_no_controller(kube, job):
    script = """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        print("attempt", os.environ["TORCHELASTIC_RESTART_COUNT"])
        time.sleep(0 if os.environ["TORCHELASTIC_RESTART_COUNT"] == "2" else 600)
        """
    project = job(script, rest="max_restarts = 2")
    kube.kubectl("apply", "-f", "-", input=kube.ddpctl("plan", cwd=project, check=True).stdout)
    for attempt, index in enumerate((1, 0)):
        both = lambda: kube.ddpctl("logs", cwd=project).stdout.count(f"] attempt {attempt}") == 2  # noqa: B023, E731
        wait_until(both, f"attempt {attempt}", 200, 1)
        kube.kubectl("delete", "pod", f"--selector=batch.kubernetes.io/job-completion-index={index}", "--wait=false")
    kube.kubectl("wait", f"job/{project.name}", "--for=condition=Complete", "--timeout=170s")
    status = kube.ddpctl("status", "--json", cwd=project).json()
    assert (status["state"], status["attempt"]) == ("succeeded", 2)


def test_a_model_is_served_by_two_pods_and_test_chat_and_forward_reach_it(kube, job, tmp_path):
    tiny_model("llama", tmp_path / "model")
    add_tokenizer(tmp_path / "model")
    models = kube.cluster.lab.state / "models"  # which every node sees
    shutil.copytree(tmp_path / "model", models, copy_function=shutil.copyfile)
    volumes = f'volumes = [{{ mountPath = "/models/tiny", hostPath = {{ path = "{models}" }} }}]'
    hosts = f'[kubernetes]\nimage = "{IMAGE}"\nnodes = 2\n{volumes}\n[serve]\nmodel = "/models/tiny"\n'
    project, key = job(files={"hosts.toml": hosts}), {"DDPCTL_API_KEY": "open-sesame-7"}

    started = kube.ddpctl("start", cwd=project, env=key, check=True, timeout=280)
    assert "stage 1: layers" in started.stdout
    assert kube.ddpctl("status", "--json", cwd=project).json()["api_healthy"] is True
    rows = kube.ddpctl("test", "--json", cwd=project, env=key, check=True).json()["measurements"]
    assert {row["name"]: row["value"] for row in rows}["stages"] == 2
    assert kube.ddpctl("chat", "--json", "--max-tokens=4", "Hi", cwd=project, env=key, check=True).json()["answer"]
    assert "401" in kube.ddpctl("chat", "Hi", cwd=project).stderr
    with kube.popen("forward", "--port=0", cwd=project) as forward:
        url = forward.stdout.readline().strip()
        fetch = f"""if True:
            import urllib.request as r
            asked = r.Request("{url}/models", headers={{"Authorization": "Bearer open-sesame-7"}})
            print(r.build_opener(r.ProxyHandler({{}})).open(asked).read().decode())"""
        listed = kube.cluster.run(kube.cluster.python, "-c", fetch)
        os.killpg(forward.pid, signal.SIGINT)
    assert json.loads(listed.stdout)["data"][0]["id"] == "/models/tiny", listed
    kube.ddpctl("stop", cwd=project, check=True)
