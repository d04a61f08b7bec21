"""Strike running jobs with faults, and check ddpctl's invariants. Needs what tests/support/lab.py needs.

Trial i has the seed SEED + i. To replay one, give its seed and --trials 1.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.campaign import resuming
from tests.campaign.runner import play_all
from tests.campaign.scenarios import scenario
from tests.campaign.trial import Trial
from tests.support import lab


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--labs", type=int, default=4, help="how many trials run at once (default: 4)")
    variant = parser.add_mutually_exclusive_group()
    variant.add_argument("--checkpoints", action="store_true", help="strike a job that saves into a shared path")
    variant.add_argument("--bridge", action="store_true", help="run every job through the bridge")
    options = parser.parse_args()
    if options.trials < 1 or options.labs < 1:
        parser.error("--trials and --labs must be at least 1")
    if not lab.available():
        parser.error("needs Linux, root, iproute2 and sshd")
    draw, kind = partial(scenario, bridge=options.bridge), Trial
    if options.checkpoints:
        draw, kind = resuming.scenario, resuming.Trial
    scenarios = [draw(options.seed + index) for index in range(options.trials)]
    began, failed = time.monotonic(), []
    with tempfile.TemporaryDirectory(prefix="ddpctl-campaign-") as folder:
        for result in play_all(scenarios, options.labs, Path(folder), kind):
            print(f"{'FAILED' if result.problem else 'ok':6} {result.seconds:5.1f}s  {result.scenario}", flush=True)
            if result.problem:
                failed.append(result.scenario.seed)
                print(result.problem, flush=True)
    passed, gloo = len(scenarios) - len(failed), sum(each.gloo for each in scenarios)
    print(f"{passed} of {len(scenarios)} trials passed in {time.monotonic() - began:.0f} s; {gloo} used Gloo")
    for seed in failed:
        flag = " --checkpoints" if options.checkpoints else " --bridge" if options.bridge else ""
        print(f"replay: python -m tests.campaign --trials 1 --seed {seed}{flag}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
