"""Cutting a process's output into whole lines."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

MAX_LINE = 2**20
REDRAW_EVERY = 1.0
REDRAWN = b"\x1f\n"  # in a log, it ends a state of a line that is still being redrawn


class LineCutter:
    """Cuts one stream. A line that is redrawn with carriage returns is sampled, and its last state is always kept."""

    def __init__(self, secrets: Sequence[bytes] = (), sample_end: bytes = b"\n") -> None:
        self._sample_end = sample_end
        self._rest = b""
        self._drawn = b""
        self._drawn_at = float("-inf")
        self._secrets = secrets

    def feed(self, data: bytes, now: float) -> bytes:
        data = self._rest + data
        end = data.rfind(b"\n") + 1
        lines, self._rest = data[:end], data[end:]
        if b"\r" in lines:
            lines = self._settle(lines)
        # A return at the very end may be half of a Windows line end.
        if b"\r" in self._rest[:-1]:
            lines += self._sample(now)
        if len(self._rest) > MAX_LINE:
            lines += self._overflow()
        return hide_secrets(lines, self._secrets)

    def finish(self) -> bytes:
        rest, self._rest = self._rest, b""
        return hide_secrets(self._settle(rest + b"\n"), self._secrets) if rest.strip(b"\r") else b""

    def _overflow(self) -> bytes:
        # The cut must fall inside neither a secret that is still arriving nor a character.
        rest = hide_secrets(self._rest, self._secrets)
        cut = max(0, len(rest) - max(map(len, self._secrets), default=1))
        cut = next((at for at in range(cut, max(cut - 4, 0), -1) if rest[at] & 0xC0 != 0x80), cut)
        self._rest = rest[cut:]
        return _visible(rest[:cut]) + b"\n"

    def _settle(self, lines: bytes) -> bytes:
        settled = [_visible(line) for line in lines[:-1].split(b"\n")]
        if self._drawn and settled[0] == self._drawn:
            del settled[0]
        self._drawn = b""
        return b"".join(line + b"\n" for line in settled)

    def _sample(self, now: float) -> bytes:
        state = _visible(self._rest)
        latest = self._rest[self._rest.rfind(b"\r") :]
        self._rest = latest if latest.strip() else b"\r" + state + latest
        if not state or state == self._drawn or now - self._drawn_at < REDRAW_EVERY:
            return b""
        self._drawn, self._drawn_at = state, now
        return state + self._sample_end


def secret_forms(secrets: Iterable[str]) -> list[bytes]:
    # Hiding a very short value would garble the log and protect nothing.
    lines = [line for secret in secrets for line in secret.splitlines()]
    parts = {part for line in lines for part in (line, line.strip()) if len(part) >= 4}
    forms = {form for part in parts for form in _as_quoted(part)}
    return sorted((form.encode("utf-8", "surrogateescape") for form in forms), key=len, reverse=True)


def _as_quoted(text: str) -> list[str]:
    """The text as it is, and as JSON, Python and a shell write it between quotes."""
    in_json = [json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]]
    as_bytes = repr(text.encode("utf-8", "surrogateescape"))[2:-1]
    in_python = [repr(text)[1:-1], repr(text + '"')[1:-2], ascii(text)[1:-1], as_bytes]
    return [text, *in_json, *in_python, text.replace("'", "'\"'\"'"), text.replace("'", "'\\''")]


def hide_secrets(text: bytes, secrets: Sequence[bytes]) -> bytes:
    for secret in secrets:
        text = text.replace(secret, b"***")
    return text


def _visible(line: bytes) -> bytes:
    if b"\r" not in line:
        return line
    return next((state for state in reversed(line.split(b"\r")) if state.strip()), b"")
