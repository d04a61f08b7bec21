"""How ddpctl asks a person for a password, or about a host key."""

from typing import Protocol


class Prompter(Protocol):
    """A person at a terminal. Callers ask one question at a time."""

    def secret(self, question: str) -> str: ...

    def confirm(self, question: str) -> bool: ...

    def tell(self, text: str) -> None: ...
