"""One program for every rank: load this stage's layers, join the others, and serve."""

import functools
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from launcher.contract.checkpoint import Checkpoint, read_checkpoint
from launcher.contract.errors import DdpctlError, Finding, Refused
from launcher.serve.adapters import load_adapter
from launcher.serve.architectures import check_supported, longest_context
from launcher.serve.download import download
from launcher.serve.engine import Engine, StageMaker, relay
from launcher.serve.grammar import Grammars
from launcher.serve.limits import choose_limits
from launcher.serve.link import Link, StageLost
from launcher.serve.options import HOST_NAME, ServerOptions, check_exposure, parse_options
from launcher.serve.request import StageReport
from launcher.serve.sampler import Sampler
from launcher.serve.stage import Stage
from launcher.serve.step import Step
from launcher.serve.weights.lora import read_lora
from launcher.serve.weights.recipe import Recipe, converted

log = logging.getLogger(__name__)

# llguidance follows a schema's references by recursion, with 4 kB a level, and an overflow ends the process. The
# largest schema that the API takes has 10,000 levels.
_THREAD_STACK = 64 * 2**20


class _Signalled(BaseException):
    pass


def main() -> NoReturn:
    options = parse_options()
    threading.stack_size(_THREAD_STACK)
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("launcher").setLevel(logging.INFO)
    code = 1
    try:
        _run(options, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    except _Signalled as signalled:
        code = 128 + signalled.args[0]
    except DdpctlError as error:
        # One line, because a failed job's summary quotes a rank's last.
        problem = error.findings[0]
        print(f"error: {problem.message}{f'; {problem.remedy}' if problem.remedy else ''}", file=sys.stderr)
        code = error.exit_code
    except StageLost as error:
        print(f"error: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # a normal exit would wait for threads and for unsent messages


def _run(options: ServerOptions, rank: int, stages: int) -> NoReturn:
    key = os.environ.get(options.api_key_env, "").strip() or None
    listener = None
    if rank == 0:
        from launcher.serve.api.server import bind

        check_exposure(options.listen, options.api_key_env, key)
        listener = bind(options.listen, options.port)
    link = Link(os.environ, options.timeout) if stages > 1 else None
    if options.source == "hub":
        options = replace(options, model=download(options.model), name=options.name or options.model)
    checkpoint = _read(options.model)
    recipe = Recipe(options.quantize, read_lora(options.adapter) if options.adapter else None)
    check_supported(converted(checkpoint, recipe), [options.engine])
    split = options.ranges(checkpoint.layers, stages)
    layers = split[rank]
    if recipe.changes(checkpoint):
        from launcher.serve.weights.convert import convert

        folder = str(convert(options.model, checkpoint, recipe, layers, lambda done, total: None))
        options, checkpoint = replace(options, model=folder, name=options.name or options.model), _read(folder)
    dtype = checkpoint.dtype if options.dtype == "auto" else options.dtype
    adapter = load_adapter(options.engine, options.model, checkpoint, layers, dtype, options.device)
    described = f"layers {layers.start}-{layers.stop - 1} of {checkpoint.layers}"
    log.info("stage %d: %s, %s on %s, %s", rank, described, options.engine, adapter.device, dtype)
    host = os.environ.get(HOST_NAME) or socket.gethostname()
    report = StageReport(host, options.engine, adapter.device, layers.start, layers.stop - 1)

    def stage(notify: Callable[[Step], None]) -> Stage:
        last = rank == stages - 1
        return Stage(adapter, report, Sampler(Grammars(options.model, checkpoint), notify) if last else None)

    if link:
        link.join()
    if listener is None:
        assert link
        relay(stage, link)
    _coordinate(options, checkpoint, split, stage, link, listener, key)


def _coordinate(
    options: ServerOptions,
    checkpoint: Checkpoint,
    split: list[range],
    stage: StageMaker,
    link: Link | None,
    listener: socket.socket,
    key: str | None,
) -> NoReturn:
    from launcher.serve.api.model import Model
    from launcher.serve.api.server import HttpServer
    from launcher.serve.text import end_tokens, load_tokenizer

    tokenizer = load_tokenizer(options.model)
    limits = functools.partial(choose_limits, options, longest_context(checkpoint, [options.engine]))
    engine = Engine(stage, link, limits, end_tokens(options.model, checkpoint, tokenizer))
    context = engine.limits.layout.context
    vocabulary = checkpoint.setting("vocab_size") or len(tokenizer)
    model = Model(options.name or options.model, tokenizer, context, vocabulary, alias=options.alias)
    server = HttpServer(model, engine, options, listener, key)
    address = f"[{options.listen}]" if ":" in options.listen else options.listen
    log.info("serving %s at http://%s:%d/v1, with a context of %d tokens", model.name, address, options.port, context)
    for number in (signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGBREAK", signal.SIGINT)):  # a stop on Windows
        signal.signal(number, _leave)
    reason = "the server is stopping"
    try:
        engine.run(server.deliver)
    except Exception as error:
        reason = f"the pipeline failed: {error}"
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher's reply to a lost stage must not cut this short
        server.close(reason)


def _leave(number: int, frame: object) -> None:
    raise _Signalled(number)


def _read(folder: str) -> Checkpoint:
    try:
        return read_checkpoint(folder)
    except (OSError, ValueError) as error:
        raise Refused(Finding(f"cannot read the model in {folder}: {error}")) from None
