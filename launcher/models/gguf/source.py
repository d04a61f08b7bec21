"""A GGUF model that the controller can read: its own files, or a repository's on the Hugging Face hub."""

import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.contract.errors import Finding, Refused
from launcher.contract.events import Listener, Progress
from launcher.contract.gguf import Gguf, GgufFile, joined, models_among, parts_of, read_header, read_path
from launcher.contract.wording import some
from launcher.models.source import explain_hub_error, silent_bar

USUAL = "Q4_K_M"  # taken from a repository with several, as llama.cpp does
_RANGE = 4 * 2**20


@dataclass(frozen=True)
class GgufSource:
    name: str  # a hub name with its file's, or an absolute path
    folder: Path
    version: str
    gguf: Gguf
    missing: tuple[str, str, tuple[str, ...]] | None = None  # the repository, commit and files to download


def open_path(path: Path) -> GgufSource:
    try:
        found, gguf = read_path(str(path))
        folder = Path(found)
        stamps = [(file.name, file.size, (folder / file.name).stat().st_mtime_ns) for file in gguf.files]
    except (OSError, ValueError) as error:
        raise Refused(Finding(f"cannot read {path}: {error}", "name one whole GGUF file")) from None
    version = hashlib.sha256(repr(stamps).encode()).hexdigest()[:12]
    return GgufSource(str(folder / gguf.files[0].name), folder, version, gguf)


def open_hub(repository: str, tag: str | None) -> GgufSource:
    """Fetches only headers, so that a model can be refused before it is downloaded. A cached one needs no network."""
    import huggingface_hub as hub

    try:
        snapshot = Path(hub.snapshot_download(repository, allow_patterns=[], tqdm_class=silent_bar(lambda _: None)))
        commit = snapshot.name
        cached = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
        try:
            listing = hub.list_repo_tree(repository, revision=commit, recursive=True)
            sizes = {entry.path: entry.size for entry in listing if isinstance(entry, hub.hf_api.RepoFile)}
        except Exception:
            if not models_among(cached, tag):
                raise
            sizes = {name: (snapshot / name).stat().st_size for name in cached}
        parts = parts_of(_choose(repository, sizes, tag))
        if absent := [part for part in parts if part not in sizes]:
            raise ValueError(f"{absent[0]} is missing")
        name, first = f"{repository}/{parts[0]}", snapshot / parts[0]
        if cached >= set(parts):
            return GgufSource(name, first.parent, commit[:12], read_path(str(first))[1])
        gguf = joined([_remote_header(repository, commit, part, sizes[part]) for part in parts])
    except Refused:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        raise Refused(explain_hub_error(repository, error)) from error
    return GgufSource(name, first.parent, commit[:12], gguf, (repository, commit, tuple(parts)))


def download(source: GgufSource, listener: Listener) -> None:
    """Downloads the files into the hub's own cache, where other programs find them too."""
    if source.missing is None:
        return
    import huggingface_hub as hub

    repository, commit, parts = source.missing
    task, total = f"downloading {repository}", sum(file.size for file in source.gguf.files)
    finished = done = 0

    def report(in_file: int) -> None:
        nonlocal done
        done = max(done, finished + in_file)
        listener(Progress(task, min(done, total - 1), total))

    try:
        for part, file in zip(parts, source.gguf.files, strict=True):
            hub.hf_hub_download(repository, part, revision=commit, tqdm_class=silent_bar(report))
            finished += file.size
    except Exception as error:
        raise Refused(explain_hub_error(repository, error)) from error
    listener(Progress(task, total, total))


def _choose(repository: str, names: Iterable[str], tag: str | None) -> str:
    every = models_among(names)
    if not every:
        raise Refused(Finding(f"{repository} has no GGUF model", "name a repository that has; most end with -GGUF"))
    found = every if not tag and len(every) == 1 else models_among(names, tag or USUAL)
    if len(found) == 1:
        return found[0]
    problem = f"{repository} has {'several files' if found else 'no file'} for {tag or USUAL}"
    raise Refused(Finding(problem, f"put one of these, or its last word, after a colon: {some(found or every, 30)}"))


def _remote_header(repository: str, commit: str, name: str, size: int) -> GgufFile:
    import huggingface_hub as hub

    with io.BufferedReader(_Ranges(hub.hf_hub_url(repository, name, revision=commit), size), _RANGE) as file:
        return read_header(file, name.rpartition("/")[2], size)


class _Ranges(io.RawIOBase):
    """A file on the hub, read from its start."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        from huggingface_hub import get_session, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        count = min(len(buffer), self._size - self._position)
        if not count:
            return 0
        headers = {**build_hf_headers(), "Range": f"bytes={self._position}-{self._position + count - 1}"}
        response = get_session().get(self._url, headers=headers, follow_redirects=True, timeout=60)
        hf_raise_for_status(response)
        start = 0 if response.status_code == 206 else self._position  # a mirror may send the whole file
        buffer[:count] = response.content[start : start + count]
        self._position += count
        return count
