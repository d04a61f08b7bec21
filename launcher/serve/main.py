"""One program for every rank: load this stage's layers, join the others, and serve."""

import logging
import os
import signal
import socket
import sys
import traceback
from typing import NoReturn

from launcher.contract.checkpoint import Checkpoint, read_checkpoint
from launcher.contract.errors import DdpctlError, Finding, Refused
from launcher.serve import ring as links
from launcher.serve.adapters import load_adapter
from launcher.serve.architectures import check_supported, longest_context
from launcher.serve.engine import Engine, relay
from launcher.serve.options import Options, check_exposure, parse_options
from launcher.serve.ring import Ring, StageLost
from launcher.serve.scheduler import Scheduler
from launcher.serve.stage import Stage

log = logging.getLogger(__name__)


class _Signalled(BaseException):
    pass


def main() -> NoReturn:
    options = parse_options()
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
    os._exit(code)  # a normal exit aborts while a thread still waits inside Gloo


def _run(options: Options, rank: int, stages: int) -> NoReturn:
    key = os.environ.get(options.api_key_env, "").strip() or None
    listener = None
    if rank == 0:
        from launcher.serve.api.server import bind

        check_exposure(options.listen, options.api_key_env, key)
        listener = bind(options.listen, options.port)
    if stages > 1:
        links.join()
    checkpoint = _read(options.model)
    check_supported(checkpoint, [options.engine])
    split = options.ranges(checkpoint.layers, stages)
    layers = split[rank]
    dtype = checkpoint.dtype if options.dtype == "auto" else options.dtype
    adapter = load_adapter(options.engine, options.model, checkpoint, layers, dtype, options.device)
    described = f"layers {layers.start}-{layers.stop - 1} of {checkpoint.layers}"
    log.info("stage %d: %s, %s on %s, %s", rank, described, options.engine, adapter.device, dtype)
    stage = Stage(adapter, last=rank == stages - 1)
    if listener is None:
        relay(stage, Ring(options.timeout))
    _coordinate(options, checkpoint, split, stage, listener, key)


def _coordinate(
    options: Options,
    checkpoint: Checkpoint,
    split: list[range],
    stage: Stage,
    listener: socket.socket,
    key: str | None,
) -> NoReturn:
    from launcher.serve.api.app import Api
    from launcher.serve.api.desk import Desk
    from launcher.serve.api.metrics import Metrics
    from launcher.serve.api.parameters import Model
    from launcher.serve.api.server import HttpServer
    from launcher.serve.text import end_tokens, load_tokenizer

    tokenizer = load_tokenizer(options.model)
    limits = (longest_context(checkpoint, [options.engine]), options.max_context, options.cache_tokens)
    context = min(limit for limit in limits if limit)
    scheduler = Scheduler(
        stages=len(split),
        max_batch=options.max_batch,
        cache_tokens=options.cache_tokens or context * options.max_batch,
        end_tokens=end_tokens(options.model, checkpoint, tokenizer),
    )
    engine = Engine(scheduler, stage, Ring(options.timeout) if len(split) > 1 else None)
    engine.warm_up()
    model = Model(options.name or options.model, tokenizer, context, checkpoint.setting("vocab_size") or len(tokenizer))
    desk = Desk(engine, options.max_batch + options.max_queue)
    server = HttpServer(Api(model, desk, Metrics(engine, split), key), desk, listener)
    address = f"[{options.listen}]" if ":" in options.listen else options.listen
    log.info("serving %s at http://%s:%d/v1, with a context of %d tokens", model.name, address, options.port, context)
    for number in (signal.SIGTERM, signal.SIGINT):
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
