"""The real HTTP API in this process, over an engine that says what a test tells it to."""

import contextlib
import functools
import http.client
import json
import random
import tempfile
from types import SimpleNamespace

from launcher.serve.options import ServerOptions
from launcher.serve.request import Failure, Logprobs, Output, StageReport
from tests.support.models import add_tokenizer
from tests.support.needs import need_module

CONTEXT = 6000
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "name": "weather",
    "description": "Tells the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 12},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'


def tokenizer_with(template=None, special=()):
    """One token for each byte, and the `special` ones."""
    need_module("transformers")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = add_tokenizer(folder)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


class Opening(str):
    """The start of an answer, which the engine goes on with at random."""


class ScriptedEngine:
    """Answers with the texts given to `say`, and fails a request whose grammar does not allow its text.

    With no text left it writes at random, within the grammar. An answer that is None stays open.
    """

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.requests, self.cancelled, self.script = [], [], []
        self.scheduler = SimpleNamespace(running=0, waiting=0)
        self.steps = 0
        self.reports = [
            StageReport("first", "torch", "cuda:0", 0, 19, 9_400_000_000),
            StageReport("<i>second</i>", "mlx", "gpu", 20, 29, 512_000_000),
        ]
        self.deliver = None
        self._random = random.Random(0)

    def say(self, *texts):
        self.requests.clear()
        self.script[:] = texts

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)

    def submit(self, request):
        self.requests.append(request)
        text = self.script.pop(0) if self.script else Opening("")
        if text is None:
            return
        matcher = request.sampling.grammar and self._matcher(request.sampling.grammar)
        end = self.tokenizer.eos_token_id
        tokens = self.tokenizer.encode(text) + ([] if isinstance(text, Opening) else [end])
        if matcher and not matcher.consume_tokens(tokens):
            self.deliver([Output(request.number, None, "error", failure=Failure("grammar", matcher.get_error()))])
            return
        if isinstance(text, Opening):
            tokens += self._invent(matcher, min(request.max_tokens, 2000))
        tokens = tokens[: request.max_tokens]
        finishes = [None] * (len(tokens) - 1) + ["stop" if tokens[-1:] == [end] else "length"]
        self.write(request, tokens or [None], finishes)

    def write(self, request, tokens, finishes):
        wanted = request.sampling.logprobs
        outputs = []
        for token, finish in zip(tokens, finishes, strict=True):
            scored = None if wanted is None or token is None else Logprobs(token, -0.5, ((token, -0.5),) * wanted)
            outputs.append(Output(request.number, token, finish, scored, cached_tokens=min(3, len(request.prompt))))
        self.deliver(outputs)

    def cancel(self, number):
        self.cancelled.append(number)

    @functools.cached_property
    def _vocabulary(self):
        import llguidance.hf

        return llguidance.hf.from_tokenizer(self.tokenizer)

    def _matcher(self, grammar):
        import llguidance

        return llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)

    def _invent(self, matcher, most):
        end = self.tokenizer.eos_token_id
        if not matcher:
            return [*self._random.choices(range(3, len(self.tokenizer)), k=8), end]
        tokens = []
        while len(tokens) < most and tokens[-1:] != [end]:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            tokens.append(self._random.choice(allowed))
            matcher.consume_token(tokens[-1])
        return tokens


class Api:
    def __init__(self, engine, port, key):
        self.engine, self.port, self.key = engine, port, key
        self.url = f"http://127.0.0.1:{port}"

    def send(self, method, path, body=None, headers=None):
        """The status, the headers and the text."""
        headers = {**({"Authorization": f"Bearer {self.key}"} if self.key else {}), **(headers or {})}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read().decode()

    def post(self, path, expected=200, **body):
        status, _, text = self.send("POST", path, body)
        assert status == expected, text
        return json.loads(text)

    def events(self, path, **body):
        status, _, text = self.send("POST", path, {**body, "stream": True})
        assert status == 200, text
        return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]

    def chat(self, expected=200, **body):
        return self.post("/v1/chat/completions", expected, **{"messages": HELLO, **body})


@contextlib.contextmanager
def scripted_api(tokenizer=None, key=None, **settings):
    tokenizer = tokenizer or tokenizer_with()
    from launcher.serve.api.model import Model
    from launcher.serve.api.server import HttpServer, bind

    engine, options = ScriptedEngine(tokenizer), ServerOptions("folder", **settings)
    with bind("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        model = Model("tiny", tokenizer, CONTEXT, len(tokenizer), options.alias)
        server = HttpServer(model, engine, options, listener, key)
        engine.deliver = server.deliver
        try:
            yield Api(engine, port, key)
        finally:
            server.close("the test is over")
