"""A conversation with a job's model."""

from collections.abc import Generator
from typing import Any

from launcher.ops.api.client import ApiClient, ApiFailure


class Chat:
    def __init__(self, client: ApiClient, system: str | None = None, **settings: Any) -> None:
        """Begin a conversation. `settings`, such as temperature, go into every request."""
        self.model = client.model()
        self.forgotten = 0  # exchanges that the latest answer had to leave out
        self._client = client
        self._system = [{"role": "system", "content": system}] if system else []
        self._settings = {name: value for name, value in settings.items() if value is not None}
        self._history: list[dict[str, str]] = []

    def clear(self) -> None:
        self._history.clear()

    def ask(self, text: str) -> Generator[str, None, None]:
        """Yields the answer in pieces. One that is cut short is remembered as far as it came."""
        question, answer = {"role": "user", "content": text}, ""
        try:
            for piece in self._stream(question):
                answer += piece
                yield piece
        finally:
            if answer:
                self._history[: 2 * self.forgotten] = []
                self._history += [question, {"role": "assistant", "content": answer}]

    def _stream(self, question: dict[str, str]) -> Generator[str, None, None]:
        for forgotten in range(len(self._history) // 2 + 1):
            self.forgotten = forgotten
            kept = self._history[2 * self.forgotten :]
            try:
                body = {"model": self.model, "messages": [*self._system, *kept, question], **self._settings}
                yield from self._client.stream(body)
                return
            except ApiFailure as failure:
                if failure.code != "context_length_exceeded" or not kept:
                    raise
