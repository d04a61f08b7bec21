"""Real training scripts resume on three hosts with no shared disk."""

from pathlib import Path

import pytest

from tests.support.jobs import ONE_THREAD
from tests.support.needs import need_module
from tests.support.waiting import wait_until

need_module("torch")
SETTINGS = f'{ONE_THREAD}[job]\nshared = ["checkpoints/"]\nmax_restarts = 3\non_lost_host = "wait"\nstop_grace = 1'


def files(workdir):
    """Without the file that each host writes for itself."""
    paths = [path for path in workdir.glob("checkpoints/**/*") if path.is_file() and "every_host" not in path.parts]
    try:
        return {path.relative_to(workdir): path.read_bytes() for path in paths}
    except FileNotFoundError:
        return object()  # equal to nothing


@pytest.mark.timeout(900)
@pytest.mark.parametrize("styles", ["rank_zero every_host sharded", pytest.param("trainer", marks=pytest.mark.long)])
def test_a_new_run_a_crash_a_reboot_and_a_replaced_host_end_with_the_weights_of_an_undisturbed_run(cluster, styles):
    lab, script = cluster.lab, Path(__file__).with_name("resuming_script.py").read_bytes()
    project = cluster.project({"job.py": script, "hosts.toml": cluster.hosts_file(SETTINGS)})
    first, second = (cluster.home(host) / "ddpctl" / project.name for host in (1, 2))
    cluster.ddpctl("run", "job.py", "first", *styles.split(), cwd=project, check=True, timeout=400)

    def await_step(run, step):
        wait_until(lambda: run.poll() is not None or (first / f"stands-at-{step}").exists(), f"step {step}", 600)
        assert run.poll() is None, run.communicate()

    with cluster.popen("run", "job.py", "again", *styles.split(), cwd=project) as run:
        try:
            await_step(run, 12)
            lab.reboot(1)  # it keeps its disk, so the copy need not have been made
            await_step(run, 16)
            wait_until(lambda: files(first) == files(second), "the copy", 120, 0.3)
            lab.cut(1)
            lab.reboot(1)
            cluster.on(1, "rm -rf .ddpctl ddpctl")
            lab.heal(1)
            out, err = run.communicate(timeout=400)
        finally:
            run.kill()
            cluster.ddpctl("stop", cwd=project)

    assert run.returncode == 0, out + err
    for style in styles.split():
        assert [out.count(f"{style} resumed from {step}\n") for step in (4, 8, 12, 16)] == [3] * 4, out
        assert out.count(f"{style} has the weights of an undisturbed run: True") == 3, out
