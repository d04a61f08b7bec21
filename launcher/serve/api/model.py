"""What the API knows of the model."""

from typing import Any

from launcher.serve.api.chat.template import ChatTemplate
from launcher.serve.api.errors import ApiError
from launcher.serve.text import special_tokens, token_bytes


class Model:
    def __init__(self, name: str, tokenizer: Any, context: int, vocabulary: int, alias: str | None = None) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.context = context
        self.vocabulary = vocabulary
        self.special_tokens = special_tokens(tokenizer)
        self.added_tokens = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
        self.template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self._alias = alias
        self._spellings: dict[int, bytes] = {}

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name, self._alias):
            problem = f"the model {name!r:.200} is not served here; use {self.name!r}"
            raise ApiError(404, problem, "model", "model_not_found")

    def check_tokens(self, tokens: list[int], param: str) -> None:
        """Refuses a token outside the embedding, which would crash a stage and fail every request."""
        if tokens and (min(tokens) < 0 or max(tokens) >= self.vocabulary):
            raise ApiError(400, f"{param!r} must consist of the model's tokens, 0 to {self.vocabulary - 1}", param)

    def spelling(self, token: int) -> bytes:
        if token not in self._spellings:
            self._spellings[token] = token_bytes(self.tokenizer, token)
        return self._spellings[token]
