"""Creating a job's objects, all or none, and removing them."""

import contextlib
import shlex
import time
from collections.abc import Sequence

from launcher.contract.errors import Finding, Refused, Unreachable
from launcher.kube.kubectl import Denied, Kubectl
from launcher.kube.names import Object, labels, secret_name, selector
from launcher.kube.snapshot import unix_time

_LAUNCH_TIME = 30.0


def validate(kubectl: Kubectl, job: Object) -> None:
    """Have the server judge the Job without storing it, and under another name, in case it is running."""
    metadata = {key: value for key, value in job["metadata"].items() if key != "name"}
    kubectl.create([job | {"metadata": metadata | {"generateName": f"{job['metadata']['name']}-"}}], "--dry-run=server")


def clear_abandoned(kubectl: Kubectl, name: str) -> None:
    """Remove what is left of a Job that was deleted by hand."""
    for service in kubectl.get("services", f"--selector={selector(name)}"):
        if time.time() - unix_time(service["metadata"]["creationTimestamp"]) < _LAUNCH_TIME:
            raise Refused(Finding(f"another launch of {name} may be under way", "wait a moment, or pass --replace"))
        remove(kubectl, [name], 0)


def create(kubectl: Kubectl, objects: Sequence[Object]) -> None:
    """Create all of the objects or none. The Service is first and acts as a lock, and the Job is last."""
    service, *middle, job = objects
    kubectl.create([service])
    try:
        kubectl.create(middle)
        kubectl.create([job])
    except BaseException:
        with contextlib.suppress(Refused):
            remove(kubectl, [job["metadata"]["name"]], job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"])
        raise


def secret_command(kubectl: Kubectl, name: str, variables: Sequence[str]) -> str:
    """The shell command that makes the Secret, with the labels by which `stop` finds it."""
    program, secret = shlex.join(["kubectl", *kubectl.options]), secret_name(name)
    literals = " ".join(f'--from-literal={variable}="${variable}"' for variable in variables)
    marks = " ".join(map("=".join, labels(name).items()))
    return f"{program} create secret generic {secret} {literals} && {program} label secret {secret} {marks}"


def remove(kubectl: Kubectl, names: Sequence[str], grace: float) -> None:
    """Delete the objects that carry ddpctl's labels for these names, and wait until the pods are gone."""
    ours = f"--selector={selector(*names)}"
    timeout = round(grace) + 90
    try:
        kubectl.run("delete", "jobs.batch", ours, "--cascade=foreground", f"--timeout={timeout}s", timeout=timeout + 30)
    except Denied as error:
        if "timed out waiting" not in str(error):
            raise
        remedy = f"their node may be down; once it is surely off: kubectl delete pods --force '{ours}'"
        raise Unreachable(Finding(f"some pods have not ended after {timeout} s", remedy)) from None
    # The Service goes only now, since ranks may need their names while they save a checkpoint.
    try:
        kubectl.run("delete", "configmaps,secrets,services", ours, "--wait=false")
    except Denied as error:
        # Many roles have no access to Secrets, and then cannot have made one.
        if error.reason != "Forbidden" or "secrets" not in str(error):
            raise
        kubectl.run("delete", "configmaps,services", ours, "--wait=false")
