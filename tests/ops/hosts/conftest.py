import functools

import pytest


@pytest.fixture
def project(cluster):
    hosts = cluster.hosts_file('[job]\nscript = "job.py"\nenv = { WHO = "us" }\nsecrets = ["TOKEN"]')
    script = """
        import os, pathlib
        pathlib.Path("out/deep").mkdir(parents=True, exist_ok=True)
        pathlib.Path("out/deep/result.bin").write_bytes(os.environ["RANK"].encode() * 1_200_000)
        pathlib.Path("out/empty").touch()
        if os.environ["RANK"] == "0" and not os.path.exists("latest.pt"):
            os.symlink("out/deep/result.bin", "latest.pt")
            os.symlink("/etc", "out/elsewhere")
    """
    return cluster.project({"job.py": script, "hosts.toml": hosts})


@pytest.fixture
def ddpctl(cluster, project):
    """Runs ddpctl in the project, with its secret set."""
    return functools.partial(cluster.ddpctl, cwd=project, env={"TOKEN": "hunter2-hunter2"})
