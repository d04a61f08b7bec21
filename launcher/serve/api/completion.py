"""The one request that every route translates its own into, and the settings that all routes share."""

import secrets
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from launcher.serve.api.chat.parser import Syntax
from launcher.serve.api.errors import ApiError
from launcher.serve.api.model import Model
from launcher.serve.api.validation import Record
from launcher.serve.request import GenerationRequest, Sampling

MOST_CHOICES = 128


def _stop_list(given: Any) -> Any:
    stops = given if isinstance(given, list) else [given]
    if len(stops) > 256 or not all(isinstance(stop, str) and len(stop) <= 1000 for stop in stops):
        raise ValueError("takes up to 256 strings of up to 1000 characters")
    return [stop for stop in stops if stop]


def _bias_table(given: Any) -> Any:
    """llama.cpp's clients send pairs, and false to ban a token."""
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        return {str(token): -100 if bias is False else bias for token, bias in given}
    return given


Stops = Annotated[list[str], BeforeValidator(_stop_list)]
Limit = Annotated[int, Field(ge=-1)]  # -1 is as many tokens as fit
Alternatives = Annotated[int, Field(ge=0, le=20)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Factor = Annotated[float, Field(ge=0.01, le=100)]
_Token = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Biases = Annotated[dict[_Token, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_bias_table)]


class Settings(Record):
    model: str | None = None
    stream: bool = False
    max_tokens: Limit | None = None
    stop: Stops = Field(default_factory=list)
    seed: int = -1  # as in llama.cpp, -1 is a random one
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: _Factor | None = None
    logit_bias: _Biases = Field(default_factory=dict)
    # llama.cpp's names for two of those.
    repeat_penalty: _Factor = 1.0
    n_predict: Limit | None = None

    def sampling(self, model: Model) -> Sampling:
        biases = {int(token): bias for token, bias in self.logit_bias.items()}
        model.check_tokens(list(biases), "logit_bias")
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            seed=secrets.randbits(63) if self.seed == -1 else self.seed,
            top_k=self.top_k if 0 < self.top_k < model.vocabulary else 0,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty or self.repeat_penalty,
            logit_bias=tuple(biases.items()),
        )

    def limit(self, *own: str, default: int = -1, least: int = 1) -> int | None:
        """Returns the most tokens in an answer, if there is a limit. `own` are the route's other names for it."""
        key = next((key for key in (*own, "max_tokens", "n_predict") if getattr(self, key) is not None), None)
        wanted: int = getattr(self, key) if key else default
        if 0 <= wanted < least:
            raise ApiError(400, f"{key!r} must be at least {least}, or -1 for as many as fit", key)
        return None if wanted == -1 else wanted


@dataclass(frozen=True)
class Completion:
    model: Model
    prompts: list[list[int]]
    max_tokens: int | None
    sampling: Sampling
    stops: list[str]
    copies: int = 1  # choices for each prompt
    syntax: Syntax | None = None  # None for a text that is not a chat's answer
    one_call: bool = False  # the answer ends with its first tool call

    def check(self, param: str) -> None:
        """`param` is the route's name for the prompt."""
        if len(self.prompts) * self.copies > MOST_CHOICES:
            raise ApiError(400, f"the number of prompts times 'n' must be at most {MOST_CHOICES}", param)
        context = self.model.context
        for prompt in self.prompts:
            if not prompt:
                raise ApiError(400, "the prompt is empty", param)
            if len(prompt) >= (context + 1 if self.max_tokens == 0 else context):
                # Clients know an overflow by these words.
                problem = f"prompt is too long: {len(prompt)} tokens > {context - 1} maximum"
                problem += f"; the maximum context length is {context} tokens, including the answer"
                raise ApiError(400, problem, param, "context_length_exceeded")
            self.model.check_tokens(prompt, param)

    def sequences(self) -> list[GenerationRequest]:
        """Returns a request for each choice, numbered by its index."""
        found: list[GenerationRequest] = []
        for prompt in self.prompts:
            room = self.model.context - len(prompt)
            length = room if self.max_tokens is None else min(room, self.max_tokens)
            for copy in range(self.copies):
                sampling = self.sampling._replace(seed=(self.sampling.seed + copy) % 2**64)
                found.append(GenerationRequest(len(found), prompt, length, sampling))
        return found
