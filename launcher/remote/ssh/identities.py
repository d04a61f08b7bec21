"""The user's keys that sign without a question: unencrypted files, and what the agent holds."""

import base64
import io
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_ssh_private_key

from launcher.remote.ssh.settings import SshSettings

_ORDINARY = ("ssh-ed25519", "ssh-rsa", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521")


class _AgentKey(paramiko.AgentKey):
    """Signs under a lock, because all hosts share one connection to the agent and its protocol has no request ids."""

    def __init__(self, agent: paramiko.Agent, blob: bytes, lock: threading.Lock) -> None:
        super().__init__(agent, blob)
        self._signing = lock

    def sign_ssh_data(self, data: Any, algorithm: str | None = None) -> Any:
        with self._signing:
            return super().sign_ssh_data(data, algorithm)


class Identities:
    """Parses each key once, and only when it is about to be offered."""

    def __init__(self) -> None:
        self._files: dict[str, paramiko.PKey | None] = {}
        self._lock = threading.Lock()
        self._agent: paramiko.Agent | None = None
        self._held: list[paramiko.PKey] | None = None

    def keys(self, settings: SshSettings) -> Iterator[paramiko.PKey]:
        """Yields keys in ssh's order: the agent's that the settings name, its others, and then the files."""
        paths = settings.identity_files
        held = self._agent_keys()
        named = {_public_blob(path) for path in paths} if held else set()
        offered = [key for key in held if key.asbytes() in named]
        if not settings.get("identitiesonly"):
            offered += [key for key in held if key.asbytes() not in named]
        yield from offered
        for path in paths:
            key = self._file_key(path)
            if key is not None and all(key.asbytes() != other.asbytes() for other in offered):
                yield key

    def complete(self, settings: SshSettings) -> bool:
        """Whether `keys` holds all that ssh would try, with none that is encrypted or on a hardware token."""
        held = {key.asbytes() for key in self._agent_keys()}
        if self._agent and len(self._agent.get_keys()) > len(self._agent_keys()):
            return False
        files = filter(os.path.exists, settings.identity_files)
        return all(_public_blob(path) in held or self._file_key(path) is not None for path in files)

    def close(self) -> None:
        if self._agent:
            self._agent.close()

    def _agent_keys(self) -> list[paramiko.PKey]:
        with self._lock:
            if self._held is None:
                try:
                    self._agent, signing = paramiko.Agent(), threading.Lock()
                    usable = [key for key in self._agent.get_keys() if key.get_name() in _ORDINARY]
                    self._held = [_AgentKey(self._agent, key.asbytes(), signing) for key in usable]
                except (paramiko.SSHException, OSError):
                    self._held = []
            return self._held

    def _file_key(self, path: str) -> paramiko.PKey | None:
        with self._lock:
            if path not in self._files:
                self._files[path] = _load(path)
            return self._files[path]


def _public_blob(path: str) -> bytes | None:
    try:
        return base64.b64decode(Path(path.removesuffix(".pub") + ".pub").read_bytes().split()[1])
    except (OSError, ValueError, IndexError):
        return None


def _load(path: str) -> paramiko.PKey | None:
    try:
        status = os.stat(path)
        if sys.platform != "win32" and status.st_uid == os.getuid() and status.st_mode & 0o077:
            return None  # ssh refuses a key that others can read
        return _parse(Path(path).read_bytes())
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm, paramiko.SSHException):
        return None  # missing, damaged, encrypted, or on a hardware token


def _parse(data: bytes) -> paramiko.PKey:
    """Parses a private key. paramiko's loader misreads some ECDSA keys, and spends 0.2 s on an RSA key's primes."""
    load = load_ssh_private_key if b"BEGIN OPENSSH PRIVATE KEY" in data else load_pem_private_key
    key = load(data, None, unsafe_skip_rsa_key_validation=True)
    if isinstance(key, RSAPrivateKey):
        return paramiko.RSAKey(key=cast(Any, key))
    if isinstance(key, EllipticCurvePrivateKey):
        return paramiko.ECDSAKey(vals=(key, key.public_key()))
    return paramiko.Ed25519Key(file_obj=io.StringIO(data.decode()))
