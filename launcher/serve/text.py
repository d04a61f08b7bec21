"""Between text and tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.contract.checkpoint import Checkpoint, read_json
from launcher.contract.errors import Finding, Refused

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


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


class Decoder:
    """Turns tokens into text as they come, without tearing a character or showing any part of a stop string."""

    def __init__(self, tokenizer: Any, stops: Sequence[str] = (), context: Sequence[int] = ()) -> None:
        """`context` is what the tokens continue: many tokenizers drop the space at the start of a text."""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        endings = (list(context[-count:]) for count in range(1, 6))
        self._before = next((tokens for tokens in endings if self._decode(tokens)[:1] not in ("", _INCOMPLETE)), [])
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._before, self._pending = self._pending, []
        return self._release(text)

    def finish(self) -> str:
        if self.stopped:
            return ""
        return self._release(self._pending_text()) + self._held

    def _pending_text(self) -> str:
        before = self._decode(self._before)
        whole = self._decode(self._before + self._pending)
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _release(self, new: str) -> str:
        text = self._held + new
        found = [text.index(stop) for stop in self._stops if stop in text]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        cut = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]
