"""The two things that travel in ConfigMaps: the pods' runtime, and a small project. Equal input gives equal bytes."""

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

MAX_PACKED = 10**6
# `kubectl apply` copies an object, in base64, into an annotation that holds 256 KiB.
PART_SIZE = 180_000

_PACKAGE = Path(__file__).parent.parent
_SHARED = (
    *(
        f"contract/{name}.py"
        for name in ("errors", "facts", "history", "plan", "records", "status", "victims", "wording")
    ),
    *("host/bell.py", "host/hook/sitecustomize.py", "host/lines.py", "host/sockets.py", "kube/pod/*.py"),
)
_IN_THE_IMAGE = 'put the code in the image and set code = "image" in [kubernetes]'


def runtime() -> bytes:
    """A zip that Python runs as it is."""
    files = {f"launcher/{folder}__init__.py": b"" for folder in ("", "contract/", "host/", "kube/")}
    files["__main__.py"] = b"from launcher.kube.pod.main import main\n\nmain()\n"
    for path in sorted(path for pattern in _SHARED for path in _PACKAGE.glob(pattern)):
        files[f"launcher/{path.relative_to(_PACKAGE).as_posix()}"] = path.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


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
    script = (config.job.program.script or "/").removeprefix("./")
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
