import subprocess
import sys

import pytest

from launcher.config.load import load
from launcher.config.model import Api, Overrides, Program
from launcher.contract.errors import ConfigError

TABLES = """
[hosts.mac]
ssh = "local"
procs = 0
[hosts.mini2]
ssh = "ml@mini2.local"
script = "worker.py"
env = { A = "host" }
[hosts."gpu[1-2]"]
args = []
[defaults]
procs = 2
env = { A = "defaults", B = "defaults", C = "defaults" }
[job]
module = "pkg.train"
args = ["--lr", 1e-4, 3.10, 3, ",", true]
env = { A = "job", B = "job" }
"""
ARGS = ("--lr", "1e-4", "3.10", "3", ",", "true")


def test_defaults_and_the_job_are_folded_into_each_host(loaded):
    mac, mini2, gpu1, gpu2 = loaded(TABLES).hosts
    assert (mac.local, mac.procs, mac.program) == (True, 0, Program(module="pkg.train", args=ARGS))
    assert (mini2.ssh, mini2.procs, mini2.program) == ("ml@mini2.local", 2, Program(script="worker.py", args=ARGS))
    assert mini2.env == {"A": "host", "B": "job", "C": "defaults"}
    assert (gpu1.ssh, gpu2.name, gpu2.program) == ("gpu1", "gpu2", Program(module="pkg.train"))


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("local,Local,local", ["local", "local-2", "local-3"]),
        ("ml@mini2:2222,gpu[08-10]", ["mini2", "gpu08", "gpu09", "gpu10"]),
        ("box:2201, box:2202,", ["box-2201", "box-2202"]),
        ("ann@box,bob@box", ["ann-box", "bob-box"]),
        ("r[1-2]n[1,3]", ["r1n1", "r1n3", "r2n1", "r2n3"]),
        ("ml@[fd00::1]:22,fd00::2,ssh://a:22", ["fd00-1", "fd00-2", "a"]),
    ],
)
def test_hosts_from_the_command_line_need_no_file_and_get_safe_names(project, typed, names):
    config = load(None, Overrides(hosts=(typed,)))
    assert [host.name for host in config.hosts] == names
    assert (config.path, config.project, config.job.name) == (None, project, "resnet")


def test_the_command_line_picks_hosts_with_their_tables_and_adds_new_ones(loaded):
    hosts = loaded(TABLES, hosts=("MINI2", "new", "local", "local"), procs=4, python="/py").hosts
    assert [(host.name, host.procs) for host in hosts] == [("mini2", 4), ("new", 4), ("mac", 0), ("local", 4)]
    assert hosts[0].program.script == "worker.py"
    assert {host.python for host in hosts} == {"/py"}


def test_picking_hosts_keeps_each_rdma_device_pointing_at_its_peer(loaded):
    text = '[hosts.a]\nrdma = ["", "ab", "ac"]\n[hosts.b]\nrdma = ["ba", "", "bc"]\n[hosts.c]\nrdma = ["ca", "cb", ""]'
    assert [host.rdma for host in loaded(text, hosts=("c,a",)).hosts] == [("", "ca"), ("ac", "")]


def test_a_script_is_found_from_a_subfolder_and_replaces_every_program(loaded, project, monkeypatch):
    (project / "src").mkdir()
    monkeypatch.chdir(project / "src")
    config = loaded(TABLES, script="train.py", args=("-x",))
    assert config.project == project
    assert {host.program for host in config.hosts} == {config.job.program} == {Program("src/train.py", args=("-x",))}


def test_a_script_replaces_serve_and_its_api(loaded):
    text = 'hosts = ["a"]\n[serve]\nmodel = "m"\nport = 9000'
    assert loaded(text).api == Api(9000, "/health", "DDPCTL_API_KEY")
    config = loaded(text, script="train.py")
    assert (config.serve, config.api) == (None, None)


def test_only_an_absolute_script_may_be_outside_the_project(loaded, refused, project):
    (project.parent / "link").symlink_to(project)
    for typed, script in [("/srv/t.py", "/srv/t.py"), (f"{project.parent}/link/t.py", "t.py"), ("-t.py", "./-t.py")]:
        assert loaded('hosts = ["a"]', script=typed).job.program.script == script
    assert "not a file in the project" in refused('hosts = ["a"]', script="../t.py")[0]


def test_folders_with_unlike_foreign_names_make_unlike_safe_job_names(tmp_path):
    names = []
    for folder in ("模型", "训练", "My Project", "nul"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "hosts.toml").write_text('hosts = ["a"]')
        names.append(load(tmp_path / folder).job.name)
    assert len(set(names)) == 4 and all(name.isascii() for name in names)
    assert names[2] == "My-Project" and names[3] != "nul"


def test_a_missing_file_points_at_the_one_that_notepad_saved(project):
    (project / "hosts.toml.txt").touch()
    with pytest.raises(ConfigError, match=r"rename hosts\.toml\.txt"):
        load()


def test_kubernetes_takes_the_defaults_and_the_flags_and_gives_way_to_named_hosts(loaded):
    text = '[kubernetes]\nimage = "i"\ngpus = 8\nshm = "8 GiB"\n[defaults]\nenv = { A = 1 }\n[job]\nscript = "/a/t.py"'
    cluster = loaded(text, nodes=4).kubernetes
    assert (cluster.nodes, cluster.ranks_per_node, cluster.shm, cluster.code) == (4, 8, "8Gi", "image")
    assert cluster.env == {"A": "1"}
    assert loaded(text, hosts=("local",)).kubernetes is None


def test_loading_imports_no_third_party_package(project):
    code = "import sys, launcher.config.load; print(*{'toml', 'rich', 'paramiko', 'difflib'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
