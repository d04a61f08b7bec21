"""Which paths a sync leaves out: .gitignore files, then `exclude`, then `include`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from launcher.config.model import Sync
from launcher.contract.errors import ConfigError, Finding

# pathspec lets a pattern match everything below a folder that it names. git judges each level by itself, and `!folder`
# does not bring back the ignored files in it. So paths and patterns both get a last part that no file name can have.
_FILE, _FOLDER, _EITHER = "\0file", "\0folder", "\0*"


class Patterns:
    """One list of gitignore patterns. Paths are relative to where it stands, and a folder's ends with a slash."""

    def __init__(self, lines: Iterable[str], *, below: bool = False, setting: str | None = None) -> None:
        """With `below`, a pattern that names a folder also names all that is in it."""
        self._rules: list[tuple[re.Pattern[str], bool]] = []
        self._below = below
        for line in lines:
            if line.strip() and not line.startswith("#"):
                self._add(line, setting)
        # Most paths match nothing, and one search says so.
        self._any = re.compile("|".join(f"(?:{rule.pattern})" for rule, _ in self._rules) or "(?!)", re.DOTALL)

    def verdict(self, path: str) -> bool | None:
        """True if the last pattern to match names it, False if that one is negated, None if none does."""
        if not self._below:
            path = path + _FOLDER if path.endswith("/") else f"{path}/{_FILE}"
        if not self._any.search(path):
            return None
        return next(named for rule, named in reversed(self._rules) if rule.search(path))

    def _add(self, line: str, setting: str | None) -> None:
        from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

        try:
            regex, named = GitIgnoreSpecPattern.pattern_to_regex(line)
            if regex and not self._below:
                regex, named = GitIgnoreSpecPattern.pattern_to_regex(_exact(line))
            if regex and named is not None:
                unnamed = re.sub(r"\(\?P<\w+>", "(?:", regex)  # a joined expression cannot repeat a group's name
                self._rules.append((re.compile(unnamed, re.DOTALL), named))
        except (ValueError, re.error):
            if setting:  # git passes over a bad line of its own files
                message = f"[sync] {setting}: {line!r} is not a valid pattern"
                raise ConfigError(Finding(message, "write it as in .gitignore")) from None


def _exact(line: str) -> str:
    """Rewrites a pattern to end with a marker, so that it names a path and not the paths below it."""
    negation, pattern = ("!", line[1:]) if line.startswith("!") else ("", line)
    if not pattern.endswith("\\ "):
        pattern = pattern.rstrip()
    marker = _FOLDER if pattern.endswith("/") else _EITHER
    pattern = pattern.removesuffix("/")
    if "/" not in pattern:
        pattern = f"**/{pattern}"
    if pattern.endswith("/**"):  # names what is in a folder, and not the folder itself
        pattern += "/*"
    return f"{negation}{pattern}/{marker}"


@dataclass(frozen=True)
class Ignores:
    """The .gitignore files that apply in one folder, outermost first."""

    layers: tuple[tuple[Patterns, str, int], ...] = ()  # each with what to put before a path, and how much to cut off

    @classmethod
    def above(cls, project: Path) -> "Ignores":
        """Reads the ignore files of the repository that the project is part of."""
        folders = [project, *project.parents]
        top = next((folder for folder in folders if (folder / ".git").exists()), None)
        if top is None:
            return cls()
        files = [(top, top / ".git/info/exclude")]
        files += [(folder, folder / ".gitignore") for folder in reversed(folders[1 : folders.index(top) + 1])]
        layers: list[tuple[Patterns, str, int]] = []
        for folder, file in files:
            if file.is_file():
                prefix = "".join(f"{part}/" for part in project.relative_to(folder).parts)
                layers.append((_read(file), prefix, 0))
        return cls(tuple(layers))

    def within(self, folder: str, file: Path) -> "Ignores":
        return Ignores((*self.layers, (_read(file), "", len(folder))))

    def ignores(self, path: str) -> bool:
        for patterns, prefix, cut in reversed(self.layers):
            verdict = patterns.verdict(prefix + path[cut:])
            if verdict is not None:
                return verdict
        return False


class SyncPatterns:
    """The `exclude` and `include` of `[sync]`."""

    def __init__(self, sync: Sync) -> None:
        self.exclude = Patterns(sync.exclude, setting="exclude")
        self.include = Patterns(sync.include, below=True, setting="include")
        self.shared = sync.shared
        self._stems = [_stem(pattern) for pattern in sync.include if not pattern.startswith("!")]

    def may_include_from(self, folder: str) -> bool:
        """Whether an ignored folder must be walked all the same."""
        return any(stem.startswith(folder) or folder.startswith(stem) for stem in self._stems)


def _stem(pattern: str) -> str:
    """The literal start of every path that the pattern can match."""
    return re.split(r"[*?\[\\]", pattern.lstrip("/"))[0] if "/" in pattern.rstrip("/") else ""


def _read(file: Path) -> Patterns:
    return Patterns(file.read_text("utf-8-sig", "surrogateescape").splitlines())
