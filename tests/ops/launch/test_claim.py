import re


def test_a_launch_makes_no_sync_call_to_a_host_whose_copy_is_unchanged(cluster):
    hosts = cluster.hosts_file('[job]\ncommand = ["cat", "note.py"]', cluster.hosts[:2])
    project = cluster.project({"note.py": "first\n", "hosts.toml": hosts})

    def run():
        result = cluster.ddpctl("run", "--verbose", cwd=project, check=True)
        synced = set(re.findall(r"(\w+): call sync\.begin", result.stderr))
        return sorted(synced), re.findall(r"\] (.*)", result.stdout)

    assert run() == (["node1", "node2"], ["first", "first"])
    assert run() == ([], ["first", "first"])
    cluster.on(2, f"echo edited > ddpctl/{project.name}/note.py")
    assert run() == (["node2"], ["first", "first"])
    (project / "note.py").write_text("second\n")
    assert run() == (["node1", "node2"], ["second", "second"])
