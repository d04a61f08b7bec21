"""What the API asks of the engine, and what it gets back."""

from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "error"]  # with "stop", the last token is no part of the text


class Sampling(NamedTuple):
    """How to choose tokens. The grammar, the penalties and the bias come first, then temperature, then the filters."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0  # 0 keeps all tokens
    min_p: float = 0.0
    presence_penalty: float = 0.0  # this one and the next count the answer's tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt's tokens too
    logit_bias: tuple[tuple[int, float], ...] = ()  # pairs of a token and its bias
    logprobs: int | None = None  # how many of the likeliest tokens to report; with 0, only the token's own logprob
    prompt_logprobs: bool = False
    grammar: str | None = None  # as llguidance's LLMatcher takes it

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def stateful(self) -> bool:
        """Whether the choice depends on the tokens so far, and not only on the logits."""
        return self.penalised or self.grammar is not None


class GenerationRequest(NamedTuple):
    number: int
    prompt: list[int]
    max_tokens: int  # may be 0
    sampling: Sampling = Sampling()


class Logprobs(NamedTuple):
    """The model's own log-probabilities at one position, before any setting of `Sampling` changes them."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # likeliest first


class Failure(NamedTuple):
    cause: Literal["grammar", "overflow"]
    message: str


class Output(NamedTuple):
    """One token of an answer. The last output of a request has a `finish`."""

    request: int
    token: int | None  # None after a failure, and for a request with no `max_tokens`
    finish: FinishReason | None
    logprobs: Logprobs | None = None
    prompt_logprobs: tuple[Logprobs, ...] = ()  # in the first output, for each token of the prompt but its first
    cached_tokens: int = 0  # how much of the prompt came from the prefix cache
    failure: Failure | None = None  # with "error"


class StageReport(NamedTuple):
    """A stage, and its totals since it started."""

    host: str
    engine: str
    device: str
    first_layer: int
    last_layer: int
    memory: int = 0  # bytes of weights and caches
    tokens: int = 0
    busy_seconds: float = 0.0
    sequences: int = 0  # that it works on now
