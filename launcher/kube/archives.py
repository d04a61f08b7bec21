"""The two things that travel in ConfigMaps: ddpctl's host code, and a small project. Equal input gives equal bytes."""

import gzip
import io
import tarfile
import zipfile
from pathlib import Path

from launcher.config.model import Config
from launcher.contract import wording
from launcher.contract.errors import ConfigError, Finding, Refused
from launcher.contract.sync import plain_mode
from launcher.project.files import File, scan, unreadable
from launcher.remote import bundle

MAX_PACKED = 10**6
# `kubectl apply` copies an object, in base64, into an annotation that holds 256 KiB.
PART_SIZE = 180_000

_IN_THE_IMAGE = 'put the code in the image and set code = "image" in [kubernetes]'


def runtime() -> dict[str, bytes]:
    """The host code that SSH hosts get too, in parts, and a zip that Python runs as it is to unpack them."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), (bundle.PACKAGE / "host/pod/unpack.py").read_bytes())
    parts = {f"lib-{number:02}": part for number, part in enumerate(_in_parts(bundle.archive()))}
    return {"runtime.zip": buffer.getvalue(), **parts}


def project_parts(config: Config) -> list[bytes]:
    files = scan(config.project, config.sync)
    _require_script(config, files)
    buffer = io.BytesIO()
    with gzip.GzipFile(fileobj=buffer, mode="wb", mtime=0) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
        for file in files:
            # Source packs to a fifth or so. What is fifty times the limit is data, and not worth the wait.
            if file.status.st_size > 50 * MAX_PACKED or buffer.tell() > MAX_PACKED:
                raise _too_big(files)
            _add(archive, config.project, file)
    data = buffer.getvalue()
    if len(data) > MAX_PACKED:
        raise _too_big(files)
    return _in_parts(data)


def _in_parts(data: bytes) -> list[bytes]:
    return [data[start : start + PART_SIZE] for start in range(0, len(data), PART_SIZE)]


def _add(archive: tarfile.TarFile, project: Path, file: File) -> None:
    member = tarfile.TarInfo(file.name)
    member.mode = plain_mode(file.status.st_mode)
    try:
        content = (project / file.name).read_bytes() if file.link is None else b""
    except OSError as error:
        raise unreadable(error) from None
    if file.link is not None:
        member.type, member.linkname = tarfile.SYMTYPE, file.link
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


def _require_script(config: Config, files: list[File]) -> None:
    script = (config.job.program.script or config.job.program.file or "/").removeprefix("./")
    if script.startswith("/") or any(f"{script}/".startswith(f"{file.name}/") for file in files):
        return
    if (config.project / script).exists():
        raise ConfigError(Finding(f"{script} is ignored, so it would not be shipped", "add it to [sync] include"))
    raise ConfigError(Finding(f"there is no {script} in {config.project}", f"correct the name, or {_IN_THE_IMAGE}"))


def _too_big(files: list[File]) -> Refused:
    biggest = sorted(files, key=lambda file: -file.status.st_size)[:3]
    names = ", ".join(f"{file.name} ({wording.size(file.status.st_size)})" for file in biggest)
    message = (
        f"the project packs to more than the {wording.size(MAX_PACKED)} that can travel with a job. Biggest: {names}"
    )
    return Refused(Finding(message, f"leave data out with .gitignore or [sync] exclude, or {_IN_THE_IMAGE}"))
