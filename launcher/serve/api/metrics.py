"""What /metrics and the page show."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from launcher.serve.engine import Engine

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        registry = self._registry = CollectorRegistry()
        self.requests = Counter("ddpctl_requests", "Requests, by how they ended.", ["outcome"], registry=registry)
        self.prompt_tokens = Counter("ddpctl_prompt_tokens", "Tokens in accepted prompts.", registry=registry)
        self.generated_tokens = Counter("ddpctl_generated_tokens", "Tokens generated.", registry=registry)
        self.first_token = Histogram(
            "ddpctl_time_to_first_token_seconds", "From acceptance to first token.", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram(
            "ddpctl_request_duration_seconds", "From acceptance to last token.", buckets=_SECONDS, registry=registry
        )
        registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def pipeline(self) -> dict[str, Any]:
        """Returns totals since the start, with a clock, so that a reader gets rates from any two answers."""
        return {
            "seconds": time.monotonic(),
            "generated_tokens": int(self._registry.get_sample_value("ddpctl_generated_tokens_total") or 0),
            "running": self._engine.scheduler.running,
            "waiting": self._engine.scheduler.waiting,
            "stages": [report._asdict() for report in self._engine.reports],
        }

    def collect(self) -> Iterator[Metric]:
        scheduler = self._engine.scheduler
        yield GaugeMetricFamily("ddpctl_requests_running", "Requests being answered.", scheduler.running)
        yield GaugeMetricFamily("ddpctl_requests_waiting", "Requests in the queue.", scheduler.waiting)
        yield CounterMetricFamily("ddpctl_steps", "Batches that went through the pipeline.", self._engine.steps)
        labels = ["stage", "layers"]
        tokens = CounterMetricFamily("ddpctl_stage_tokens", "Tokens that a stage has processed.", labels=labels)
        busy = CounterMetricFamily("ddpctl_stage_busy_seconds", "Time that a stage has computed.", labels=labels)
        cached = GaugeMetricFamily("ddpctl_stage_sequences", "Sequences in a stage's cache.", labels=labels)
        for stage, report in enumerate(self._engine.reports):
            values = [str(stage), f"{report.first_layer}-{report.last_layer}"]
            tokens.add_metric(values, report.tokens)
            busy.add_metric(values, report.busy_seconds)
            cached.add_metric(values, report.sequences)
        yield from (tokens, busy, cached)
