import textwrap

import pytest

from tests.support.kube import Kube
from tests.support.kubepod import IMAGE


@pytest.fixture(scope="module")
def control_plane(make_cluster, tmp_path_factory):
    cluster = make_cluster(3)
    assert cluster.lab
    made = Kube(cluster, tmp_path_factory.mktemp("kube"))
    try:
        yield made.up()
    finally:
        made.down()


@pytest.fixture
def kube(control_plane):
    """Three nodes, empty at the start of each test."""
    yield control_plane
    kinds = "jobs,pods,services,configmaps,secrets,resourcequotas"
    control_plane.kubectl("delete", kinds, "--selector=component!=apiserver", "--grace-period=0", "--force")


@pytest.fixture
def job(kube):
    """job(script, more keys of [kubernetes], more keys of [job]) gives a project. Its name is its Job's too."""

    def make(script="", cluster="", rest="", image=IMAGE, files=None):
        head = f'[kubernetes]\nimage = "{image}"\nnodes = 2\n{textwrap.dedent(cluster)}\n'
        hosts = f'{head}[job]\nscript = "train.py"\n{textwrap.dedent(rest)}'
        return kube.cluster.project({"hosts.toml": hosts.encode(), "train.py": script, **(files or {})})

    return make
