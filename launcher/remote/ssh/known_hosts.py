"""The host keys that ssh is sure to accept.

Only exact names count, hashed or not. A host that is known by a wildcard or a certificate authority, or not at all,
has no keys here and so goes to the system's ssh, which decides.
"""

import base64
import hmac
import threading
from collections.abc import Iterable
from typing import NamedTuple


class HostKey(NamedTuple):
    kind: str
    blob: bytes


class _KnownHostsFile:
    def __init__(self, path: str) -> None:
        self.named: dict[str, list[HostKey]] = {}
        self.hashed: list[tuple[bytes, bytes, HostKey]] = []
        self.revoked: set[bytes] = set()
        try:
            with open(path, encoding="utf-8", errors="replace", newline="\n") as file:
                lines = file.readlines()
        except OSError:
            return
        for line in lines:
            try:
                self._add(line.split())
            except (ValueError, IndexError):
                continue  # ssh skips a damaged line too

    def keys(self, name: str) -> list[HostKey]:
        hashed = [key for salt, digest, key in self.hashed if hmac.digest(salt, name.encode(), "sha1") == digest]
        return self.named.get(name, []) + hashed

    def _add(self, words: list[str]) -> None:
        if words[0] == "@revoked":
            self.revoked.add(base64.b64decode(words[3]))
        elif not words[0].startswith(("#", "@")) and "!" not in words[0]:
            key = HostKey(words[1], base64.b64decode(words[2], validate=True))
            if words[0].startswith("|1|"):
                salt, digest = map(base64.b64decode, words[0][3:].split("|"))
                self.hashed.append((salt, digest, key))
            else:
                for name in words[0].lower().split(","):
                    self.named.setdefault(name, []).append(key)


class KnownHosts:
    """Reads each file once."""

    def __init__(self) -> None:
        self._files: dict[str, _KnownHostsFile] = {}
        self._lock = threading.Lock()

    def keys(self, name: str, paths: Iterable[str]) -> list[HostKey]:
        with self._lock:
            files = [self._read(path) for path in paths]
        return [key for file in files for key in file.keys(name) if not any(key.blob in f.revoked for f in files)]

    def _read(self, path: str) -> _KnownHostsFile:
        if path not in self._files:
            self._files[path] = _KnownHostsFile(path)
        return self._files[path]
