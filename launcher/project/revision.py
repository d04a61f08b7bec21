"""The project's commit and its uncommitted changes, as git tells them."""

import re
import subprocess
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

MAX_DIFF = 2**18
TIMEOUT = 5.0


class Revision(NamedTuple):
    commit: str | None = None
    dirty: bool | None = None
    diff: str = ""
    untracked: tuple[str, ...] = ()


def read_in_background(project: Path) -> Callable[[], Revision]:
    """Ask git while the caller does other work. The result waits for the answer."""
    found = [Revision()]
    if not any((folder / ".git").exists() for folder in (project, *project.parents)):
        return lambda: found[0]
    thread = threading.Thread(target=lambda: found.append(_read(project)), daemon=True)
    thread.start()

    def result() -> Revision:
        thread.join()
        return found[-1]

    return result


def diff_to_keep(diff: str, is_sent: Callable[[str], bool], secrets: Sequence[bytes]) -> str:
    """Keep the changes to files that the hosts get anyway, without secrets, and cut to `MAX_DIFF`."""
    kept = []
    for part in re.split(r"^(?=diff --git )", diff, flags=re.MULTILINE):
        header = re.match(r'diff --git "?a/(.*?)"? "?b/\1"?\n', part)
        if header and is_sent(header[1]):
            kept.append(part)
        elif part:
            kept.append(part.partition("\n")[0] + "\n(left out: the file is deleted, or is not synced)\n")
    text = "".join(kept)
    for secret in secrets:
        text = text.replace(secret.decode("utf-8", "replace"), "***")
    return text if len(text) <= MAX_DIFF else text[:MAX_DIFF] + "\n(cut: the diff is too long to keep)\n"


def _read(project: Path) -> Revision:
    lines = _git(project, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--", ".").splitlines()
    commit = next((found[1] for line in lines if (found := re.fullmatch(r"# branch\.oid ([0-9a-f]+)", line))), None)
    if commit is None:
        return Revision()
    changes = [line for line in lines if not line.startswith("#")]
    plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--src-prefix=a/", "--dst-prefix=b/")
    is_edited = any(not line.startswith("?") for line in changes)
    diff = _git(project, "diff", *plain, "--relative", "HEAD") if is_edited else ""
    has_new = any(line.startswith("?") for line in changes)
    untracked = _git(project, "ls-files", "-z", "--others", "--exclude-standard") if has_new else ""
    return Revision(commit, bool(changes), diff, tuple(untracked.split("\0")[:-1]))


def _git(project: Path, *words: str) -> str:
    argv = ["git", "--no-optional-locks", "-c", "core.quotePath=false", *words]
    try:
        done = subprocess.run(argv, cwd=project, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode("utf-8", "replace")
