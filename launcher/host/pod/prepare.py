"""What a pod does once, before it meets the others."""

from __future__ import annotations

import importlib.util
import io
import os
import socket
import sys

from launcher.contract.pods import PodSettings


def prepare(settings: PodSettings) -> str | None:
    """Check the image and unpack the project. Returns why this pod cannot run the job, if it cannot."""
    if missing := [module for module in settings.needs if not importlib.util.find_spec(module)]:
        return f"{sys.executable} has no {', '.join(missing)}"
    names = [name for _, name in socket.if_nameindex()]
    for wanted in filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")):
        if wanted not in names:
            return f"the pod has no interface {wanted}, only {', '.join(names)}"
    try:
        if settings.code:
            _unpack(settings.code)
    except OSError as error:
        return f"the project cannot be written to {os.getcwd()}: {error}"
    return None


def _unpack(folder: str) -> None:
    import tarfile

    packed = b""
    for name in sorted(name for name in os.listdir(folder) if name.startswith("part-")):
        with open(os.path.join(folder, name), "rb") as part:
            packed += part.read()
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        for member in archive:
            # Renamed into place, because the workdir may be a volume that all pods write at once.
            partial = os.path.join(os.path.dirname(member.name), f".ddpctl-{os.urandom(6).hex()}")
            os.makedirs(os.path.dirname(member.name) or ".", exist_ok=True)
            if member.issym():
                os.symlink(member.linkname, partial)
            elif content := archive.extractfile(member):
                with open(partial, "wb") as file:
                    file.write(content.read())
                os.chmod(partial, member.mode)
            os.replace(partial, member.name)
