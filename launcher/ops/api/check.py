"""`ddpctl test` for a job with an API: the built-in server, or a user's own in OpenAI's style."""

import re
import time
from collections.abc import Callable
from typing import Any

from launcher.contract.errors import Finding
from launcher.contract.status import Checkup, Measurement
from launcher.contract.wording import counted, spans
from launcher.ops.api.client import ApiClient, ApiFailure

_QUESTION = "Count from one to twenty in words."
_OPENING = "One, two, three, four,"
_STAGE_TOKENS = re.compile(r'^ddpctl_stage_tokens_total\{.*\bstage="(\d+)".*\} ([\d.e+]+)$', re.MULTILINE)


class _Wrong(Exception):
    """The server answered, but not as it should."""


def not_running(job: str, remedy: str = "start it with `ddpctl start`") -> Finding:
    return Finding(f"{job} is not running", remedy)


def check_api(url: str, key: str | None = None, *, health: str = "/health", stages: int | None = None) -> Checkup:
    """Check the server whose root is `url`. `stages` is how many must report their work, if any must."""
    trial = _Trial(ApiClient(url, key), health, stages)
    checks: dict[str, Callable[[], tuple[str, Any]]] = {
        "health": trial.health,
        "completion": trial.completion,
        "streaming": trial.streaming,
        "repeatable": trial.repeatable,
        "stages": trial.stages,
        "first token": trial.first_token,
        "speed": trial.speed,
    }
    needs = {"completion": "health", "first token": "streaming", "speed": "streaming", "health": None}
    rows: dict[str, Measurement] = {}
    findings = []
    for name, check in checks.items():
        needed = needs.get(name, "completion")
        if needed and not rows[needed].ok:
            rows[name] = Measurement(name, False, "not tried")
            continue
        try:
            rows[name] = Measurement(name, True, *check())
        except (ApiFailure, _Wrong) as error:
            problem = error.findings[0] if isinstance(error, ApiFailure) else Finding(*error.args)
            rows[name] = Measurement(name, False, problem.message)
            findings.append(problem._replace(message=f"{name}: {problem.message}"))
    return Checkup(tuple(findings), tuple(rows.values()))


class _Trial:
    """Each check returns its detail and its value, and may use what the earlier ones found."""

    def __init__(self, client: ApiClient, health: str, stages: int | None) -> None:
        self._client = client
        self._health = health
        self._stages = stages
        self._work_before: dict[int, float] = {}
        self._body: dict[str, Any] = {}
        self._text = ""
        self._tokens: int | None = None
        self._streamed = ""
        self._arrivals: list[float] = []

    def health(self) -> tuple[str, Any]:
        self._client.get(self._health)
        return f"{self._health} answers", True

    def completion(self) -> tuple[str, Any]:
        greedy = {"model": self._client.model(), "temperature": 0, "max_tokens": 32}
        self._work_before = self._work()
        try:
            self._body = {**greedy, "messages": [{"role": "user", "content": _QUESTION}]}
            self._text, self._tokens = self._client.complete(self._body)
        except ApiFailure as failure:
            if failure.status not in (404, 405, 501) and failure.code != "no_chat_template":
                raise
        if not self._text:  # also where a model that reasons has spent all the tokens on that
            self._body = {**greedy, "prompt": _OPENING}
            self._text, self._tokens = self._client.complete(self._body)
        if not self._text:
            raise _Wrong("the answer is empty")
        return _quote(self._text), self._text

    def streaming(self) -> tuple[str, Any]:
        began = time.perf_counter()
        for piece in self._client.stream(self._body):
            self._arrivals.append(time.perf_counter() - began)
            self._streamed += piece
        if not self._arrivals:
            raise _Wrong("the stream holds no text")
        return counted(len(self._arrivals), "piece"), len(self._arrivals)

    def repeatable(self) -> tuple[str, Any]:
        again = [self._client.complete(self._body)[0], *filter(None, [self._streamed])]
        if again[0] != self._text:  # only the first answer came without a prefix cache, which rounds differently
            self._text = self._client.complete(self._body)[0]
        for text in again:
            if text.strip() != self._text.strip():
                remedy = "temperature 0 must be greedy; in 16-bit types, other requests may also sway an answer"
                raise _Wrong(f"the same request gave {_quote(self._text)}, then {_quote(text)}", remedy)
        return f"{len(again) + 1} equal answers at temperature 0", True

    def stages(self) -> tuple[str, Any]:
        work = self._work()
        if not work and self._stages is None:
            return "not checked: the server does not report them", None
        expected = range(self._stages or len(work))
        idle = [stage for stage in expected if work.get(stage, 0) <= self._work_before.get(stage, 0)]
        if idle:
            raise _Wrong(f"no token went through stage {spans(idle)} of {len(expected)}", "see `ddpctl logs`")
        return f"{len(expected)} of {len(expected)} took part", len(expected)

    def first_token(self) -> tuple[str, Any]:
        return f"after {self._arrivals[0] * 1000:.0f} ms", self._arrivals[0]

    def speed(self) -> tuple[str, Any]:
        tokens = self._tokens if isinstance(self._tokens, int) and self._tokens > 1 else len(self._arrivals)
        first, last = self._arrivals[0], self._arrivals[-1]
        # A stream that was held back and sent in one go has no pace of its own.
        paced = tokens > 1 and last - first > last / 20
        rate = (tokens - 1) / (last - first) if paced else tokens / last
        return f"{rate:.1f} tokens/s", rate

    def _work(self) -> dict[int, float]:
        try:
            return {int(stage): float(count) for stage, count in _STAGE_TOKENS.findall(self._client.get("/metrics"))}
        except ApiFailure:
            if self._stages is not None:
                raise
            return {}


def _quote(text: str) -> str:
    return repr(text if len(text) <= 50 else text[:47] + "...")
