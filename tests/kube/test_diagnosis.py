"""What `doctor`, `test` and `status` say when a job cannot start."""

import json

from tests.support.kubepod import IMAGE
from tests.support.waiting import wait_until


def said(result):
    return "\n".join(f"{finding['message']} | {finding['remedy']}" for finding in result.json()["findings"])


def rows(result):
    return {row["name"]: row["ok"] for row in result.json()["measurements"]}


def apply_plan(kube, project, without=None):
    manifests = json.loads(kube.ddpctl("plan", cwd=project, check=True).stdout)
    manifests["items"] = [item for item in manifests["items"] if item["kind"] != without]
    kube.kubectl("apply", "-f", "-", input=json.dumps(manifests))


def status_once(kube, project, condition):
    def look():
        status = kube.ddpctl("status", "--json", cwd=project).json()
        return condition(status) and status

    return wait_until(look, "the status", timeout=120, interval=0.5)


def test_the_edit_role_is_enough_for_doctor_and_the_smoke_test_which_leaves_nothing(kube, job):
    project = job(cluster='context = "editor"')
    assert kube.ddpctl("doctor", "--json", cwd=project, check=True).json()["findings"] == []
    result = kube.ddpctl("test", "--json", cwd=project, check=True)
    assert rows(result) == {"pods": True, "dns": True, "port": True, "all-reduce": True}
    assert not kube.get("jobs,pods,configmaps")


def test_the_smoke_test_names_a_blocked_port(kube, job):
    rules = "add table inet block; add chain inet block in { type filter hook input priority 0; }; "
    for host in kube.cluster.hosts:
        kube.cluster.on(host, "nft -f -", input=rules + "add rule inet block in iifname eth0 drop\n", root=True)
    try:
        result = kube.ddpctl("test", "--json", cwd=job(cluster='start_timeout = "6s"'))
    finally:
        for host in kube.cluster.hosts:
            kube.cluster.on(host, "nft delete table inet block", root=True)
    assert result.returncode == 1 and "NetworkPolicy" in said(result), result
    assert rows(result) == {"pods": True, "dns": True, "port": False, "all-reduce": False}


def test_pods_give_up_on_a_master_that_has_no_name(kube, job):
    project = job(cluster='start_timeout = "1s"')
    apply_plan(kube, project, without="Service")
    cause = status_once(kube, project, lambda status: status["state"] == "failed")["cause"]
    assert f"{project.name}-0.{project.name} did not resolve in 1s" in cause["summary"] and "DNS" in cause["remedy"]


def test_the_pods_that_run_give_up_on_one_that_is_never_scheduled(kube, job):
    project = job(cluster='start_timeout = "4s"')
    run = kube.ddpctl("run", "--nodes", "4", cwd=project)
    assert run.returncode == 3 and "Unschedulable" in run.stderr and "start_timeout" in run.stderr, run
    assert all(pod["status"]["phase"] == "Failed" for pod in kube.get("pods"))


def test_a_wrong_interface_is_named_beside_the_real_ones(kube, job):
    run = kube.ddpctl("run", cwd=job(rest='[defaults]\nnetwork = "ib0"'))
    assert run.returncode == 3 and "no interface ib0, only lo, " in run.stderr, run


def test_status_says_why_pods_are_unschedulable(kube, job):
    project = job(cluster="gpus = 8")
    apply_plan(kube, project)
    status = status_once(kube, project, lambda status: all("Unschedulable" in h["detail"] for h in status["hosts"]))
    assert status["state"] == "starting" and "3 Insufficient nvidia.com/gpu" in status["hosts"][1]["detail"]


def test_status_says_why_the_job_gets_no_pods(kube, job):
    project = job(cluster='pod = { serviceAccountName = "trainer" }')
    assert 'serviceaccount "trainer" not found' in said(kube.ddpctl("doctor", "--json", cwd=project))
    apply_plan(kube, project)
    status = status_once(kube, project, lambda status: "FailedCreate" in status["hosts"][0]["detail"])
    assert 'serviceaccount "trainer" not found' in status["hosts"][0]["detail"]


def test_an_image_that_does_not_exist_is_refused_and_nothing_is_left(kube, job):
    run = kube.ddpctl("run", cwd=job(image="example.org/typo:1"))
    assert run.returncode == 3 and "ImagePullBackOff" in run.stderr and "image_pull_secrets" in run.stderr
    assert not kube.get("jobs,pods,configmaps")


def test_a_launch_that_meets_a_strangers_object_spares_it_and_leaves_nothing(kube, job):
    project = job()
    kube.kubectl("create", "configmap", f"{project.name}-ddpctl-part-00")
    run = kube.ddpctl("start", cwd=project)
    assert run.returncode == 3 and "already exists" in run.stderr
    left = [item["metadata"]["name"] for item in kube.get("jobs,services,configmaps")]
    assert left == ["kubernetes", f"{project.name}-ddpctl-part-00"]


def test_the_server_accepts_every_setting_and_doctor_finds_what_they_name_missing(kube, job):
    settings = """
        gpus = 2
        image_pull_secrets = ["registry"]
        node_selector = { "kubernetes.io/hostname" = "node1" }
        tolerations = [{ key = "dedicated", operator = "Exists", effect = "NoExecute", tolerationSeconds = 5 }]
        volumes = [{ mountPath = "/data", readOnly = true, persistentVolumeClaim = { claimName = "data" } }]
        resources = { requests = { cpu = 0.5, memory = "1GB" } }
        pod = { hostNetwork = true, containers = [{ name = "main", imagePullPolicy = "Always" }] }
        """
    result = kube.ddpctl("doctor", "--json", cwd=job(cluster=settings))
    assert rows(result)["manifests"] and len(result.json()["findings"]) == 3, result
    for text in ("no secret registry", "no persistentvolumeclaim data", "could hold 1; 2 nodes not matching"):
        assert text in said(result)


def test_a_misspelt_overlay_is_refused_before_anything_is_made(kube, job):
    run = kube.ddpctl("start", cwd=job(cluster="pod = { hostIpc = true }"))
    assert run.returncode == 3 and "hostIpc" in run.stderr
    assert not kube.get("jobs,configmaps")


def test_doctor_counts_the_gpus_that_other_jobs_hold(kube, job):
    project = job(cluster="gpus = 2")
    assert kube.ddpctl("doctor", "--json", cwd=project, check=True).json()["findings"] == []
    apply_plan(kube, job(cluster="gpus = 1", image=f"{IMAGE}-other"))
    wait_until(lambda: sum("nodeName" in pod["spec"] for pod in kube.get("pods")) == 2, interval=0.3)
    result = kube.ddpctl("doctor", "--json", cwd=project)
    assert result.returncode == 1 and "room for 1 now (4 of 6 free)" in said(result)


def test_doctor_names_missing_rights_a_missing_namespace_and_an_unknown_context(kube, job):
    guest = job(cluster='context = "guest"\ngpus = 1')
    found = said(kube.ddpctl("doctor", "--json", cwd=guest))
    assert "you may not: create, list, delete, get, watch jobs;" in found and "could not be counted" in found
    assert kube.ddpctl("start", cwd=guest).returncode == 3
    assert "kubectl create namespace" in said(kube.ddpctl("doctor", "--json", cwd=job(cluster='namespace = "nope"')))
    lost = job(cluster='context = "nope"')
    assert "cannot be reached" in said(kube.ddpctl("doctor", "--json", cwd=lost))
    assert kube.ddpctl("status", cwd=lost).returncode == 3
