"""The engine and real stages in one process, with no sockets and no API."""

import functools

from launcher.contract.checkpoint import read_checkpoint
from launcher.serve.engine import Engine
from launcher.serve.grammar import Grammars
from launcher.serve.limits import choose_limits
from launcher.serve.options import ServerOptions
from launcher.serve.request import GenerationRequest, StageReport
from launcher.serve.sampler import Sampler
from launcher.serve.stage import Stage
from launcher.serve.step import Step
from tests.support.models import pipeline


class LocalEngine:
    """It is also the engine's link, which runs the later stages at once."""

    def __init__(self, folder, *stages, **options):
        adapters = pipeline(folder, *stages, layout=None)
        sampler = Sampler(Grammars(str(folder), read_checkpoint(str(folder))), lambda notice: self._deliver(notice))
        report = StageReport("here", "any", "cpu", 0, 0)
        self._stages = [Stage(one, report, sampler if one is adapters[-1] else None) for one in adapters]
        limits = functools.partial(choose_limits, ServerOptions("", **options), 512)
        self.engine = Engine(lambda notify: self._stages[0], self, limits, frozenset({2}))

    def listen(self, deliver):
        self._deliver = deliver

    def send(self, step):
        for stage in self._stages[1:]:
            step = stage.run(Step.decode(step.encode()))
        self._deliver(Step.decode(step.encode()))

    def answer(self, *asked):
        """Takes triples of a prompt, `max_tokens` and a sampling, and returns each one's outputs."""
        outputs = []
        for number, request in enumerate(asked):
            self.engine.submit(GenerationRequest(number, *request))
        while sum(output.finish is not None for output in outputs) < len(asked):
            self.engine.advance(outputs.extend)
        return [[output for output in outputs if output.request == number] for number in range(len(asked))]
