"""The debug log's lines about one agent's calls: shortened, and with secrets hidden."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from launcher.contract.history import View
from launcher.host.agent.calls.logs import Batch
from launcher.host.runs.lines import hide_secrets, secret_forms

log = logging.getLogger(__name__)

MAX_TEXT = 160  # characters of one string
MAX_ITEMS = 8
MAX_LINE = 2000
# These are called many times a second, so of consecutive calls only the first is logged.
REPEATED = ("logs.read", "sync.receive", "weights.write", "tunnel.write")
# Of these mappings only the keys are shown. Users put credentials in `env` too.
VARIABLES = ("secrets", "env", "defaults", "per_attempt", "files")


class CallLog:
    def __init__(self, host: str, secrets: Iterable[str]) -> None:
        self._host = host
        self._secrets = secret_forms(secrets)
        self._latest = "the bootstrap"
        self._is_repeat = False
        self._began = time.monotonic()

    def request(self, name: str, arguments: Mapping[str, object]) -> None:
        self._is_repeat = name == self._latest and name in REPEATED
        self._latest, self._began = name, time.monotonic()
        if not self._is_repeat:
            self._write(f"call {name}({self._describe_fields(arguments)})")

    def result(self, value: object) -> None:
        if isinstance(value, Batch) and value.view:
            self._write(f"{self._latest} returned in {self._elapsed()}: {_brief(value.view)}")
        elif not self._is_repeat:
            self._write(f"{self._latest} returned in {self._elapsed()}: {self._describe(value)}")

    def error(self, message: str) -> None:
        self._write(f"{self._latest} failed in {self._elapsed()}: {self._hide(message)}")

    def _elapsed(self) -> str:
        return f"{(time.monotonic() - self._began) * 1000:.0f} ms"

    def _write(self, text: str) -> None:
        log.debug("%s: %s", self._host, _cut(text, MAX_LINE))

    def _describe(self, value: Any) -> str:
        if isinstance(value, str):
            return repr(_cut(self._hide(value), MAX_TEXT))  # hidden first: a cut or a quote would disguise a secret
        if isinstance(value, bytes):
            return f"<{len(value)} bytes>"
        if hasattr(value, "_fields"):
            defaults = value._field_defaults
            fields = {key: item for key, item in value._asdict().items() if item != defaults.get(key, ...)}
            return f"{type(value).__name__}({self._describe_fields(fields)})"
        if isinstance(value, Mapping):
            pairs = [f"{self._describe(key)}: {self._describe(value[key])}" for key in list(value)[:MAX_ITEMS]]
            return f"{{{_listed(pairs, len(value))}}}"
        if isinstance(value, Sequence):
            return f"[{_listed([self._describe(item) for item in value[:MAX_ITEMS]], len(value))}]"
        return repr(value)

    def _describe_fields(self, fields: Mapping[str, object]) -> str:
        return ", ".join(f"{name}={self._describe_field(name, value)}" for name, value in fields.items())

    def _describe_field(self, name: str, value: object) -> str:
        if name.endswith("token"):
            return "***"
        if name in VARIABLES and isinstance(value, Mapping):
            return f"{{{_listed([f'{key}: ***' for key in list(value)[:MAX_ITEMS]], len(value))}}}"
        return self._describe(value)

    def _hide(self, text: str) -> str:
        try:
            data = text.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError:  # half of a UTF-16 pair, from a Windows file name
            data = text.encode("utf-8", "backslashreplace")
        return hide_secrets(data, self._secrets).decode("utf-8", "backslashreplace")


def _brief(view: View) -> str:
    """A run's state without its plan, which the launch has shown."""
    lives = view.history.lives.items()
    states = [f"{source} exited with {life.exited.code}" if life.exited else f"{source} runs" for source, life in lives]
    supervisor = "supervisor alive" if view.alive else "supervisor gone"
    return _listed([supervisor, f"attempt {view.history.attempt}", *states[:MAX_ITEMS]], len(states) + 2)


def _listed(shown: list[str], total: int) -> str:
    return ", ".join(shown if total == len(shown) else [*shown, f"and {total - len(shown)} more"])


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."
