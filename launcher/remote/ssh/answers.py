"""Answers ssh's questions, asking the user as seldom as possible. Secrets stay in this process's memory."""

import contextlib
import re
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from launcher.contract.prompter import Prompter
from launcher.remote.ssh.failures import LoginRefused
from launcher.remote.ssh.target import Target

_PASSWORD = re.compile(r"(\S.*'s |\(.+\) )?password( for \S+)?: ?", re.IGNORECASE)


@dataclass(eq=False)
class Login:
    """One attempt to connect to one host."""

    target: Target
    asked: set[str] = field(default_factory=set)  # ssh repeats a question when the answer was wrong
    waiting: bool = False
    ended: bool = False


class Answers:
    """Asks the user for one login at a time, and remembers the answers.

    A secret that was just typed is tried by one login alone, so a typo cannot lock an account on every host.
    """

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._changed = threading.Condition()
        self._asker: Login | None = None  # the login whose turn it is to ask the user
        self._unverified: tuple[str, str] | None = None  # its question, and the user's answer
        self._secrets: dict[Hashable, str] = {}
        self._trusted: dict[str, bool] = {}
        self._told: set[str] = set()
        self._advised = False

    @contextlib.contextmanager
    def login(self, target: Target) -> Iterator[Login]:
        login, wrong = Login(target), None
        try:
            yield login
        except LoginRefused as refusal:
            question = self._unverified[0] if self._unverified else ""
            # A jump host's password was right, if it is the host behind it that refused.
            if "@" not in question or (refusal.account or "") in question:
                wrong = question
            raise
        finally:
            with self._changed:
                login.ended = True
                self._changed.notify_all()
            if not login.waiting:
                self._end_turn(login, wrong)

    def answer(self, login: Login, question: str, style: str = "") -> str | None:
        """Returns the answer to a question, or None to decline. `style` is ssh's SSH_ASKPASS_PROMPT."""
        login.waiting = True
        try:
            with self._changed:
                # In one step, so that the login that was refused is the one that asks again.
                self._end_turn(login, wrong=question)
                self._changed.wait_for(lambda: self._asker is None or login.ended)
                if login.ended:
                    return None
                self._asker = login
            try:
                return self._decide(login, question, style)
            finally:
                if self._unverified is None or login.ended:
                    self._end_turn(login, wrong=question)
        finally:
            login.waiting = False

    def await_quiet(self, timeout: float) -> bool:
        """Waits until no question is open. A login begun during one would queue, and use up sshd's LoginGraceTime."""
        with self._changed:
            return self._changed.wait_for(lambda: self._asker is None, timeout)

    def tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._prompter.tell(text)

    def _end_turn(self, login: Login, wrong: str | None = None) -> None:
        """Lets the next login ask, and stores the unverified secret unless it answered the question `wrong`."""
        with self._changed:
            if self._asker is not login:
                return
            if self._unverified and self._unverified[0] != wrong:
                question, secret = self._unverified
                self._secrets.update(dict.fromkeys(_scopes(login, question), secret))
            self._asker = self._unverified = None
            self._changed.notify_all()

    def _decide(self, login: Login, question: str, style: str) -> str | None:
        if style == "none":  # such as a request to touch a hardware key
            self.tell(question)
            return ""
        if style == "confirm":
            return "yes" if self._prompter.confirm(question) else None
        if "(yes/no" in question:
            return "yes" if self._trusts(question) else "no"
        password = bool(_PASSWORD.fullmatch(question))
        if not password and not question.startswith(("Enter passphrase for", "Enter PIN for")):
            return self._prompter.secret(question)  # a one-time code, which must not be used twice
        return self._secret(login, question, password) or None

    def _trusts(self, question: str) -> bool:
        # The first two lines name the host and its key. Many logins may ask about one jump host.
        subject = "\n".join(question.splitlines()[:2])
        if subject not in self._trusted:
            self._trusted[subject] = self._prompter.confirm(re.sub(r" ?\(yes/no.*", "?", question))
        return self._trusted[subject]

    def _secret(self, login: Login, question: str, password: bool) -> str:
        scopes = _scopes(login, question)
        secret = next((self._secrets[scope] for scope in scopes if scope in self._secrets), None)
        if secret == "":  # the user does not want to be asked
            return secret
        if secret is None or question in login.asked:
            if not self._advised and password:
                self._advised = True
                self.tell(f"To log in without a password, run `{login.target.command('ssh-copy-id')}`.")
            elif not password:
                self.tell("To be spared this question, load the key with `ssh-add`.")
            secret = self._prompter.secret(question)
            self._unverified = question, secret
            if not secret:
                self._end_turn(login)
        else:
            self._secrets[scopes[0]] = secret
        login.asked.add(question)
        return secret


def _scopes(login: Login, question: str) -> list[Hashable]:
    """Returns the keys under which an answer is stored, narrowest first."""
    # Hosts on forwarded ports of one address ask in the same words, so the narrowest key includes the target.
    scopes: list[Hashable] = [(login.target, question), question]
    return [*scopes, "any password"] if _PASSWORD.fullmatch(question) else scopes
