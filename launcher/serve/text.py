"""Between text and tokens."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.contract.checkpoint import Checkpoint, read_json
from launcher.contract.errors import Finding, Refused

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def load_tokenizer(folder: str) -> Any:
    import transformers

    remedy = "put the model's tokenizer files beside its config.json"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise Refused(Finding(f"the model's tokenizer does not load: {error}", remedy)) from None
    # Without its files, transformers makes a tokenizer that knows nothing but the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise Refused(Finding("the model has no tokenizer", remedy))
    tokenizer.encode("a")  # the first call changes its settings, which two threads cannot do at once
    return tokenizer


def end_tokens(folder: str, checkpoint: Checkpoint, tokenizer: Any) -> frozenset[int]:
    path = Path(folder, "generation_config.json")
    generation = read_json(str(path)) if path.exists() else {}
    found: set[int | None] = {tokenizer.eos_token_id}
    for value in (generation.get("eos_token_id"), checkpoint.config.get("eos_token_id")):
        found.update(value if isinstance(value, list) else [value])
    return frozenset(token for token in found if token is not None)


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return {**added, **dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))}


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Returns what one token stands for, which may be a part of a character."""
    piece = tokenizer.convert_ids_to_tokens(token) or ""
    text = str(tokenizer.decode([token], clean_up_tokenization_spaces=False))
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    if _INCOMPLETE in text and all(character in _BYTES for character in piece):
        return bytes(_BYTES[character] for character in piece)
    lost_its_space = piece.startswith("\N{LOWER ONE EIGHTH BLOCK}") and len(text) < len(piece)
    return (" " + text if lost_its_space else text).encode()


def partial_match(text: str, markers: Sequence[str]) -> int:
    """Returns where the end of the text begins that more text could make one of the markers, or else its length."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker)), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        earliest = start if start >= 0 else earliest
    return earliest


class Decoder:
    """Turns tokens into text as they come, without tearing a character or showing any part of a stop string."""

    def __init__(
        self,
        tokenizer: Any,
        stops: Sequence[str] = (),
        context: Sequence[int] = (),
        *,
        special: Mapping[int, str] | None = None,
        shown: str = "",
    ) -> None:
        """Takes the preceding tokens as `context`, because many tokenizers drop the space at the start of a text.

        The `special` tokens are left out of the text, except for those that occur in `shown`.
        """
        self.stopped: str | None = None  # the stop string that came
        self._tokenizer = tokenizer
        self._stops = stops
        self._special = special_tokens(tokenizer) if special is None else special
        self._shown = shown
        self._in_stops: set[str] = set()  # special tokens that are in the text only to be matched
        context = [token for token in context[-20:] if token not in self._special]
        endings = (context[-count:] for count in range(1, 6))
        self._before = next((tokens for tokens in endings if self._decode(tokens)[:1] not in ("", _INCOMPLETE)), [])
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        name = self._special.get(token)
        if name and name not in self._shown:
            if not any(name in stop for stop in self._stops):
                return ""
            self._in_stops.add(name)
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._before, self._pending = self._pending, []
        return self._visible(self._release(text))

    def finish(self) -> str:
        if self.stopped:
            return ""
        return self._visible(self._release(self._pending_text()) + self._held)

    def _pending_text(self) -> str:
        before = self._decode(self._before)
        whole = self._decode(self._before + self._pending)
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _release(self, new: str) -> str:
        text = self._held + new
        found = [(text.index(stop), stop) for stop in self._stops if stop in text]
        if found:
            (cut, self.stopped), self._held = min(found), ""
            return text[:cut]
        cut = partial_match(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def _visible(self, text: str) -> str:
        for name in self._in_stops:
            text = text.replace(name, "")
        return text
