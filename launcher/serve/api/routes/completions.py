"""POST /v1/completions"""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator

from launcher.serve.api.answer import Event, Writer
from launcher.serve.api.chat.parser import Text
from launcher.serve.api.choices import Update, Usage
from launcher.serve.api.completion import MOST_CHOICES, Alternatives, Completion
from launcher.serve.api.model import Model
from launcher.serve.api.routes.envelope import ChoiceSettings, ChoiceWriter, finite
from launcher.serve.request import Logprobs

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def _prompt_list(given: Any) -> Any:
    def is_prompt(one: Any) -> bool:
        return isinstance(one, str) or (isinstance(one, list) and all(type(token) is int for token in one))

    prompts = [given] if is_prompt(given) else given
    if not isinstance(prompts, list) or len(prompts) > MOST_CHOICES or not all(map(is_prompt, prompts)):
        raise ValueError(f"must be a string, a list of tokens, or a list of up to {MOST_CHOICES} of those")
    return prompts


class Request(ChoiceSettings):
    prompt: Annotated[list[str | list[int]], BeforeValidator(_prompt_list)]
    echo: bool = False
    logprobs: Annotated[Alternatives | None, BeforeValidator(lambda given: None if given is False else given)] = None


def translate(asked: Request, model: Model) -> tuple[Completion, Writer]:
    prompts = [model.tokenizer.encode(one) if isinstance(one, str) else one for one in asked.prompt]
    scores_prompt = asked.echo and asked.logprobs is not None
    sampling = asked.sampling(model)._replace(logprobs=asked.logprobs, prompt_logprobs=scores_prompt)
    limit = asked.limit(default=16, least=0 if asked.echo else 1)
    completion = Completion(model, prompts, limit, sampling, asked.stop, asked.n)
    completion.check("prompt")
    return completion, _Writer(asked, completion)


class _Writer(ChoiceWriter):
    def __init__(self, asked: Request, completion: Completion) -> None:
        super().__init__(asked, completion, "cmpl-", "text_completion")
        self._model = completion.model
        self._echoes: dict[int, tuple[str, list[int]]] = {}  # by choice, until its first token
        self._offsets: dict[int, int] = {}
        for given, prompt in zip(asked.prompt, completion.prompts, strict=True):
            text = given if isinstance(given, str) else self._model.tokenizer.decode(given)
            for _ in range(asked.n):
                index = len(self.choices)
                logprobs: dict[str, list[Any]] | None = None
                if asked.logprobs is not None:
                    logprobs = {column: [] for column in _COLUMNS}
                self.choices.append({"index": index, "text": "", "logprobs": logprobs, "finish_reason": None})
                self._offsets[index] = 0 if asked.echo else len(text)
                if asked.echo:
                    self._echoes[index] = (text, prompt)

    def begin(self, usage: Usage) -> Iterator[Event]:
        yield from ()

    def add(self, update: Update) -> Iterator[Event]:
        choice = self.choices[update.choice]
        echo, prompt = self._echoes.pop(update.choice, ("", []))
        text = echo + "".join(part.text for part in update.parts if isinstance(part, Text))
        choice.update(text=choice["text"] + text, finish_reason=update.finish)
        logprobs = None
        if choice["logprobs"] is not None:
            # An end token is listed too: evaluation harnesses drop the last entry, whatever it is.
            scores = [*update.output.prompt_logprobs, *filter(None, [update.output.logprobs])]
            rows = [self._row(update.choice, token, None) for token in prompt[:1]]
            rows += [self._row(update.choice, score.token, score) for score in scores]
            logprobs = {column: [row[number] for row in rows] for number, column in enumerate(_COLUMNS)}
            for column, values in logprobs.items():
                choice["logprobs"][column] += values
        if text or logprobs:
            yield self.chunk({"index": update.choice, "text": text, "logprobs": logprobs, "finish_reason": None})
        if update.finish:
            yield self.chunk({"index": update.choice, "text": "", "logprobs": None, "finish_reason": update.finish})

    def _row(self, index: int, token: int, score: Logprobs | None) -> tuple[str, float | None, Any, int]:
        offset = self._offsets[index]
        self._offsets[index] += sum(1 for byte in self._model.spelling(token) if byte & 0xC0 != 0x80)  # characters
        if score is None:
            return self._spelled(token), None, None, offset
        top: dict[str, float] = {}
        for one, logprob in (*score.top, (token, score.logprob)):
            top.setdefault(self._spelled(one), finite(logprob))  # two tokens may be spelled alike
        return self._spelled(token), finite(score.logprob), top, offset

    def _spelled(self, token: int) -> str:
        spelling = self._model.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
