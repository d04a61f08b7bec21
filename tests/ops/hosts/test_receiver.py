"""What `pull` does with files that change, fail, or are in the way. The host is a local one."""

import os
import random
import sys

import pytest

from launcher import Cluster, Finding, Progress, Refused
from launcher.contract.blocks import BLOCK

DATA = random.Random(0).randbytes(5 * BLOCK)


class Site:
    def __init__(self, folder):
        self.folder, self.there, self.here = folder, folder / "a", folder / "pulled/one"
        self.there.mkdir()

    def pull(self, path, job="a", on_progress=lambda event: None):
        (self.folder / "hosts.toml").write_text(f'[hosts.one]\nssh = "local"\nworkdir = "{job}"\n')
        self.warnings = []

        def listen(event):
            if isinstance(event, Finding):
                self.warnings.append(event.message)
            elif isinstance(event, Progress):
                on_progress(event)

        with Cluster(self.folder / "hosts.toml", name=job, on_event=listen) as cluster:
            return cluster.pull(path)[0]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows which files are open")
def test_a_file_that_is_being_rewritten_does_not_replace_the_good_copy(site):
    (site.there / "last.pt").write_bytes(DATA)
    site.pull("last.pt")

    with (site.there / "last.pt").open("wb", buffering=0) as file:
        file.write(b"half")
        site.pull("last.pt")

    assert (site.here / "last.pt").read_bytes() == DATA
    assert "did not fetch last.pt: still being written" in site.warnings[0]


def test_a_file_that_changes_while_it_is_read_arrives_in_one_version(site):
    (site.there / "last.pt").write_bytes(DATA)
    versions = [DATA[::-1]]

    site.pull("last.pt", on_progress=lambda event: versions and (site.there / "last.pt").write_bytes(versions.pop()))

    assert (site.here / "last.pt").read_bytes() == DATA[::-1]


def test_a_file_whose_writer_died_does_not_replace_the_good_copy(site):
    (site.there / "state.json").write_text('{"step": 1}')
    site.pull("state.json")
    (site.there / "state.json").write_text('{"ste')

    site.pull("state.json")

    assert (site.here / "state.json").read_text() == '{"step": 1}'
    assert "ends too early" in site.warnings[0]


def test_a_log_that_is_open_is_fetched(site):
    with (site.there / "train.log").open("wb", buffering=0) as file:
        file.write(b"step 1\n")
        site.pull("train.log")

    assert (site.here / "train.log").read_text() == "step 1\n"


def test_the_files_of_two_jobs_both_survive(site):
    for job in "ab":
        (site.folder / job).mkdir(exist_ok=True)
        (site.folder / job / "out").write_text(f"of {job}")
        site.pull("out", job)

    assert sorted(path.read_text() for path in (site.folder / "pulled").rglob("out")) == ["of a", "of b"]
    assert "replaced a file that this job's pulls did not write" in site.warnings[0]


def test_only_missing_blocks_travel_after_an_interruption_or_a_change(site):
    def cut(event):
        if event.done == 2 * BLOCK:
            raise Refused(Finding("cut off"))

    (site.there / "big").write_bytes(DATA)
    with pytest.raises(Refused):
        site.pull("big", on_progress=cut)
    assert not site.here.exists()

    assert site.pull("big").bytes == 3 * BLOCK
    (site.there / "big").write_bytes(b"!" + DATA[1:])
    assert site.pull("big").bytes == BLOCK
    assert (site.here / "big").read_bytes() == b"!" + DATA[1:]
    assert (sorted(os.listdir(site.folder / "pulled")), site.warnings) == ([".gitignore", "one"], [])


def test_an_unreadable_file_and_a_link_loop_cost_only_themselves(cluster):
    assert cluster.lab  # whose user is not root
    project = cluster.project({"hosts.toml": cluster.hosts_file(hosts=["node1"])})
    cluster.on(1, "mkdir -p out/shut; cd out; echo 1 > a; echo 2 > b; echo 3 > z; chmod 0 b shut; ln -s loop loop")

    result = cluster.ddpctl("pull", "~/out", cwd=project)

    assert sorted(os.listdir(project / "pulled/node1/out")) == ["a", "z"]
    assert result.returncode == 3
    assert all(text in result.stderr for text in ("out/b (Permission denied)", "out/shut (", "left out out/loop"))
