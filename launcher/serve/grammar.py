"""Holding an answer to a grammar, with llguidance."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.contract.checkpoint import Checkpoint
from launcher.serve.text import end_tokens, load_tokenizer


class GrammarError(Exception):
    pass


class Matcher:
    """One answer's place in its grammar. Once the grammar is complete, it allows only the end tokens."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def barred(self) -> NDArray[np.bool_]:
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._check()
        barred: NDArray[np.bool_] = allowed == 0
        return barred

    def advance(self, tokens: Sequence[int]) -> None:
        """Takes the answer's next tokens. If they do not fit, the next `barred` raises."""
        self._matcher.consume_tokens(list(tokens))

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error().strip().partition("\n")[0][:500])


class Grammars:
    """Compiles grammars for one model. Any thread may use it."""

    def __init__(self, folder: str, checkpoint: Checkpoint) -> None:
        self._folder = folder
        self._checkpoint = checkpoint
        self._loading = threading.Lock()
        self._vocabulary: Any = None

    def compile(self, grammar: str, answer: Sequence[int]) -> Matcher:
        import llguidance

        matcher = Matcher(llguidance.LLMatcher(self._load_vocabulary(), grammar, log_level=0))
        matcher.advance(answer)
        matcher.barred()  # much of the work is put off until the first mask
        return matcher

    def _load_vocabulary(self) -> Any:
        import llguidance.hf

        with self._loading:
            if self._vocabulary is None:
                tokenizer = load_tokenizer(self._folder)
                ends = sorted(end_tokens(self._folder, self._checkpoint, tokenizer))
                size = max(len(tokenizer), self._checkpoint.setting("vocab_size") or 0)
                self._vocabulary = llguidance.hf.from_tokenizer(tokenizer, size, ends or None)
            return self._vocabulary
