"""What `plan` gives. It needs no cluster."""

import io
import json
import random
import subprocess
import sys
import zipfile

import pytest

from launcher.config.load import load
from launcher.config.model import Overrides
from launcher.contract.errors import ConfigError, Refused
from launcher.kube import archives
from launcher.kube.names import object_name, smoke_name
from launcher.ops.backends.kubernetes import KubeBackend
from launcher.remote import bundle
from tests.support.kubepod import expand
from tests.support.lab import CHECKOUT


def objects(path, **overrides):
    return json.loads(KubeBackend(load(path, Overrides(**overrides))).plan()["manifests"])["items"]


@pytest.fixture
def pod(tmp_path):
    def spec(text="", **overrides):
        (tmp_path / "hosts.toml").write_text(f'[kubernetes]\nimage = "i"\n{text}')
        (tmp_path / "train.py").touch()
        return objects(tmp_path, **{"script": str(tmp_path / "train.py"), **overrides})[-1]["spec"]["template"]["spec"]

    return spec


def env_of(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def test_the_colossalai_example_scales_to_four_nodes_of_eight_gpus():
    service, *_, job = objects(CHECKOUT / "scripts/kubernetes/colossalai", nodes=4)
    spec = job["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    assert (service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]) == ("None", True)
    assert [job["spec"][key] for key in ("completionMode", "completions", "parallelism")] == ["Indexed", 4, 4]
    assert spec["subdomain"] == service["metadata"]["name"] == "colossalai"
    assert " ".join(container["args"]) == (
        "python3 -m torch.distributed.run --nnodes=4 --nproc-per-node=8 --node-rank=$(NODE_RANK)"
        " --master-addr=colossalai-0.colossalai --master-port=29501 --rdzv-id=$(DDPCTL_JOB_UID)"
        " --rdzv-conf=timeout=3600 -- python3 train.py --steps 200"
    )
    assert container["resources"] == {"requests": {"cpu": "32", "memory": "256Gi"}, "limits": {"nvidia.com/gpu": "8"}}
    assert {"name": "ddpctl-shm", "emptyDir": {"medium": "Memory", "sizeLimit": "32Gi"}} in spec["volumes"]
    wanted = {"COLOSSALAI_DIST_TIMEOUT": "3600", "GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "eth0"}
    assert wanted.items() <= env_of(container).items()


def test_any_argument_survives_the_kubelets_expansion(pod):
    rng = random.Random(0)
    args = tuple("".join(rng.choices(["$", "(", ")", "$(A)", "A", " "], k=rng.randint(0, 6))) for _ in range(300))
    written = pod(args=args)["containers"][0]["args"][-len(args) :]
    assert tuple(expand(word, {"A": "replaced"}) for word in written) == args


def test_an_overlay_merges_by_name_and_adds_to_lists(pod):
    spec = pod("""
        tolerations = [{ key = "a", operator = "Exists" }]
        [kubernetes.pod]
        tolerations = [{ key = "b", operator = "Exists" }]
        containers = [{ name = "main", env = [{ name = "PYTHONUNBUFFERED", value = "" }], stdin = true }]
        """)
    (container,) = spec["containers"]
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["a", "b"]
    assert (container["image"], container["stdin"]) == ("i", True)
    assert (env_of(container)["PYTHONUNBUFFERED"], env_of(container)["MASTER_PORT"]) == ("", "29501")


def test_a_workdir_on_a_users_volume_is_not_covered_by_an_empty_one(pod):
    spec = pod('volumes = [{ mountPath = "/data", hostPath = { path = "/d" } }]\n[defaults]\nworkdir = "/data/run"')
    paths = [mount["mountPath"] for mount in spec["containers"][0]["volumeMounts"]]
    assert paths == ["/ddpctl/lib", "/ddpctl/run", "/dev/shm", "/data"]


def test_an_empty_interface_variable_is_left_unset(pod):
    env = env_of(pod('[defaults]\nnetwork = "net1"\nenv = { NCCL_SOCKET_IFNAME = "" }')["containers"][0])
    assert env["GLOO_SOCKET_IFNAME"] == "net1" and "NCCL_SOCKET_IFNAME" not in env


def test_a_project_past_the_limit_is_refused_unless_its_code_is_in_the_image(pod, tmp_path):
    (tmp_path / "weights.pt").write_bytes(random.Random(0).randbytes(archives.MAX_PACKED + 1))
    with pytest.raises(Refused, match=r'(?s)1\.0 MB that can travel.*weights\.pt.*code = "image"'):
        pod()
    assert "workingDir" not in pod('code = "image"')["containers"][0]


def test_each_part_of_a_project_fits_the_annotation_that_kubectl_apply_keeps(pod, tmp_path):
    (tmp_path / "weights.pt").write_bytes(random.Random(0).randbytes(archives.MAX_PACKED - 5000))
    pod()
    sizes = [len(json.dumps(item)) for item in objects(tmp_path, script=str(tmp_path / "train.py"))]
    assert sum(sizes) > archives.MAX_PACKED and max(sizes) < 256 * 1024


def test_a_script_that_would_not_arrive_is_named(pod, tmp_path):
    with pytest.raises(ConfigError, match=r"there is no typo\.py"):
        pod(script=str(tmp_path / "typo.py"))
    with pytest.raises(ConfigError, match=r"train\.py is ignored"):
        pod('[sync]\nexclude = ["train.py"]')


def test_unlike_jobs_get_unlike_names_that_fit_a_pods_hostname():
    jobs = ["my-job", "my_job", "My-Job", "my.job", "7b", "_", "a" * 63, "a" * 62]
    names = [object_name(job) for job in jobs]
    assert names[0] == "my-job" and len(set(names)) == len(jobs)
    assert all(name[0].isalpha() and name.islower() and len(f"{smoke_name(name)}-1023") <= 63 for name in names)


def test_the_runtime_needs_only_the_standard_library_and_says_when_torch_is_missing(pod, tmp_path):
    for name, content in archives.runtime().items():
        (tmp_path / name).write_bytes(content)
    settings = json.loads(env_of(pod()["containers"][0])["DDPCTL_POD"]) | {"library": str(tmp_path / "lib")}
    env = {"NODE_RANK": "0", "DDPCTL_JOB_UID": "u", "DDPCTL_POD": json.dumps(settings)}
    argv = [sys.executable, "-S", tmp_path / "runtime.zip", "pod", ".", "--"]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.endswith("has no torch\n")) == (81, True), done.stderr


def test_the_same_job_gives_the_same_manifests_at_any_time():
    stamps = {member.date_time for member in zipfile.ZipFile(io.BytesIO(bundle.archive())).infolist()}
    assert stamps == {(1980, 1, 1, 0, 0, 0)}


@pytest.mark.parametrize("model", ["./model", "~/model", "model"])
def test_a_model_on_the_controller_is_refused_because_pods_cannot_read_it(tmp_path, model):
    (tmp_path / "model").mkdir()
    (tmp_path / "hosts.toml").write_text(f'[kubernetes]\nimage = "i"\n[serve]\nmodel = "{model}"')
    with pytest.raises(ConfigError, match="put it on a volume"):
        objects(tmp_path)


def test_the_servers_key_reaches_the_pods_only_through_the_secret(tmp_path, monkeypatch):
    (tmp_path / "hosts.toml").write_text('[kubernetes]\nimage = "i"\n[serve]\nmodel = "a/b"\nlisten = "0.0.0.0"')
    with pytest.raises(ConfigError, match="needs an API key"):
        objects(tmp_path)
    monkeypatch.setenv("DDPCTL_API_KEY", "open-sesame")
    rendered = objects(tmp_path)
    (container,) = rendered[-1]["spec"]["template"]["spec"]["containers"]
    assert "open-sesame" not in json.dumps(rendered) and "--source=hub" in container["args"]
    sources = {one["name"]: one.get("valueFrom") for one in container["env"]}
    assert all(sources[name]["secretKeyRef"]["key"] == name for name in ("DDPCTL_API_KEY", "DDPCTL_LINK_KEY"))
