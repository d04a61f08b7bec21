"""Whole jobs with `shared`, on local hosts that have workdirs of their own."""

import os
import sys
import textwrap

import pytest

from launcher import Cluster, ConfigError, Finding, Lines

pytestmark = pytest.mark.slow

HEAD = """
import os, pathlib, time
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def save(name, text):
    pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(name).write_text(text)
def until(path, text):
    while not (os.path.exists(path) and pathlib.Path(path).read_text() == text):
        time.sleep(0.05)
"""


class Site:
    def __init__(self, folder):
        self.folder = folder
        (folder / "project").mkdir()

    def run(self, script, settings='shared = ["ckpt/"]', workdirs="abc", launch=Cluster.run, **options):
        hosts = zip("abc", workdirs, strict=True)
        tables = "".join(f'[hosts.{name}]\nssh = "local"\nworkdir = "../{workdir}"\n' for name, workdir in hosts)
        (self.folder / "project/hosts.toml").write_text(f'{tables}[job]\nscript = "job.py"\n{settings}')
        (self.folder / "project/job.py").write_text(HEAD + textwrap.dedent(script))
        events = []
        options = {"name": self.folder.name, "python": sys.executable, "on_event": events.append, **options}
        with Cluster(self.folder / "project/hosts.toml", **options) as cluster:
            status = launch(cluster)
        self.log = "".join(event.text for event in events if isinstance(event, Lines))
        self.warnings = [event for event in events if isinstance(event, Finding)]
        return status

    def tree(self, host, top="ckpt"):
        top = self.folder / host / top
        return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_files_links_and_deletions_reach_every_host_while_the_job_runs_and_at_its_end(site):
    script = """
        if RANK == 0:
            save("ckpt/step1/model", "one")
            until("../c/ckpt/step1/model", "one")
            save("ckpt/step2/model", "two")
            os.symlink("step2", "ckpt/latest")
            os.remove("ckpt/step1/model")
    """
    assert site.run(script).state == "succeeded"

    for host in "abc":
        assert site.tree(host) == {"step2/model": "two"}
        assert (site.folder / host / "ckpt/latest/model").read_text() == "two"
    assert not (site.folder / "b/ckpt/step1").exists()


def test_a_save_that_a_crash_tore_is_set_aside_and_the_last_whole_one_restored(site):
    script = """
        if ATTEMPT:
            print("resumed from", open("ckpt/state.json").read())
        elif RANK == 0:
            save("ckpt/state.json", '{"step": 1}')
            until("../b/ckpt/state.json", '{"step": 1}')
            save("ckpt/state.json", '{"step": 2, "weig')
            os._exit(1)
    """
    assert site.run(script, "max_restarts = 1", share=["ckpt"]).state == "succeeded"

    assert site.log.count('resumed from {"step": 1}') == 3
    assert "a save was cut short (ckpt/state.json was not written to its end)" in site.log
    assert list(site.tree("a", ".ddpctl/replaced").values()) == ['{"step": 2, "weig']


def test_the_newest_of_differing_files_wins_and_the_sync_leaves_them_alone(site):
    for age, folder in enumerate(["b", "a", "project"]):
        (site.folder / folder / "ckpt").mkdir(parents=True)
        (site.folder / folder / "ckpt/last").write_text(f"of {folder}")
        os.utime(site.folder / folder / "ckpt/last", (1e9 + 100 * age,) * 2)

    site.run("print('read', open('ckpt/last').read())")

    assert site.log.count("read of a") == 3
    assert site.tree("b", ".ddpctl/replaced").popitem()[1] == "of b"


def test_hosts_that_share_a_disk_copy_nothing(site):
    assert site.run("save(f'ckpt/shard{RANK}', 'x')", workdirs="aaa").state == "succeeded"

    assert len(site.tree("a")) == 3
    assert site.log == ""


def test_a_shared_file_that_is_a_link_to_another_disk_travels_as_its_content(site):
    for host in "ab":
        (site.folder / host).mkdir()
        (site.folder / host / "last").symlink_to(site.folder / f"disk-of-{host}")

    site.run("RANK or save('last', 'weights')", 'shared = ["last"]')

    assert [(site.folder / name).read_text() for name in ("disk-of-b", "c/last")] == ["weights"] * 2
    assert (site.folder / "b/last").is_symlink()


def test_a_run_that_gets_only_some_hosts_is_warned_of_the_checkpoints_on_others(site):
    site.run("RANK == 2 and save('ckpt/last.pt', 'weights')", "")

    site.run("", launch=lambda cluster: cluster.run(gpus=1))

    (warning,) = site.warnings
    assert "ckpt/last.pt is only on c" in warning.message


def test_a_trial_of_a_sweep_leaves_the_saves_of_other_trials_alone(site):
    def sweep(cluster):
        cluster.sweep({"x": ["1"]})
        return cluster.wait()

    script = "save('ckpt/other.json', '{\"under way'); raise SystemExit(1)"
    site.run(script, 'shared = ["ckpt/"]\nargs = ["{x}"]', launch=sweep)

    assert [path.parent.name for path in site.folder.rglob("other.json") if "replaced" not in path.parts] == ["ckpt"]


def test_without_shared_a_launch_and_a_failure_both_give_the_line_to_add(site):
    site.run("RANK or save('out/ckpt.pt', 'weights')", "")

    cause = site.run("open('out/ckpt.pt')", "").cause

    (warning,) = site.warnings
    assert "out/ckpt.pt is only on a" in warning.message
    assert "out/ckpt.pt is on a, but not on" in cause.remedy
    line = warning.remedy.partition("[job]: ")[2]
    assert line == cause.remedy.partition("[job]: ")[2] == 'shared = ["out/"]'
    assert (site.run("open('out/ckpt.pt')", line).state, site.warnings) == ("succeeded", [])


def test_a_job_that_saves_only_outside_the_shared_paths_is_told(site):
    site.run("RANK or save('ckpts/last.pt', 'weights')")
    assert site.log.count('other hosts will not get ckpts/last.pt, because the job shares only "ckpt"') == 1

    site.run("RANK or save('ckpt/last.pt', 'weights') or save('export.pt', 'weights')")
    assert "warning" not in site.log


def test_a_host_that_cannot_take_the_files_fails_the_run_before_any_rank_starts(site):
    (site.folder / "a/ckpt/best").mkdir(parents=True)
    (site.folder / "a/ckpt/best/model").write_text("weights")
    (site.folder / "b").mkdir()
    (site.folder / "b/.ddpctl").mkdir()
    (site.folder / "b/.ddpctl/shared").write_text("in the way")

    status = site.run("print('started')")

    assert (status.state, status.cause.host) == ("failed", "b")
    assert "cannot get the shared files" in status.cause.summary
    assert "started" not in site.log


def test_a_run_ends_though_one_host_can_no_longer_record_its_files(site):
    script = """
        if RANK == 1:
            (record,) = pathlib.Path(".ddpctl/shared").iterdir()
            (record / "files.json.new").mkdir()
            save("ckpt/last", "weights")
    """
    assert site.run(script).state == "succeeded"

    assert "the shared files are not up to date on this host: b could not list its own" in site.log


@pytest.mark.parametrize("path", ["/abs", "../up", ".", "*.pt", "job.py"])
def test_a_path_that_cannot_be_shared_is_refused(site, path):
    with pytest.raises(ConfigError):
        site.run("", "", share=[path])
