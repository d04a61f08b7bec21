"""Lets a supervisor ask a rank where it stands. Python loads this by itself, before the user's script.

With P for the value of DDPCTL_STACK_FILE, P.pid names this process once it can answer. Each request appends the
stacks of all threads to P.stack, in faulthandler's format with the main thread last, and then replaces P.exception
if Python code can run.

This runs in the user's interpreter, of any Python 3 version: it uses no newer syntax, imports little, and lets no
failure of its own reach the job.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType


def _leave_paths() -> None:
    def is_elsewhere(folder: str) -> bool:
        return os.path.normcase(os.path.abspath(folder)) != here

    here = os.path.normcase(os.path.dirname(os.path.abspath(__file__)))
    sys.path[:] = filter(is_elsewhere, sys.path)
    rest = os.pathsep.join(filter(is_elsewhere, os.environ.pop("PYTHONPATH", "").split(os.pathsep)))
    if rest:
        os.environ["PYTHONPATH"] = rest


def _replace(path: str, text: str) -> None:
    with open(path + ".new", "wb") as file:
        file.write(text.encode())
    os.replace(path + ".new", path)


def _is_exiting(frame: "FrameType | None") -> bool:
    shutting_down = getattr(sys.modules.get("threading"), "_SHUTTING_DOWN", None)
    if shutting_down is not None:
        return bool(shutting_down)
    while frame and frame.f_back:
        frame = frame.f_back
    return not frame or frame.f_code.co_name not in ("<module>", "_run_module_as_main", "_find_and_load")


def _report_exception(prefix: str, handled: "BaseException | None", frame: "FrameType | None") -> None:
    try:
        exiting = _is_exiting(frame)
        import json
        import traceback

        uncaught = getattr(sys, "last_value", None)
        error = handled if uncaught is None else uncaught
        text = None if error is None else "".join(traceback.format_exception(type(error), error, error.__traceback__))
        report = {"uncaught": uncaught is not None, "exiting": exiting, "traceback": text}
        _replace(prefix + ".exception", json.dumps(report))
    except Exception:
        pass


def _answer_signals(prefix: str) -> None:
    import faulthandler

    # The module `signal` would import a dozen others.
    signal = __import__("_signal" if "_signal" in sys.builtin_module_names else "signal")

    def report(_: int, frame: "FrameType | None") -> None:
        if os.getpid() == pid:
            _report_exception(prefix, sys.exc_info()[1], frame)

    pid = os.getpid()
    stacks = os.open(prefix + ".stack", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    signal.signal(signal.SIGURG, report)
    # faulthandler's handler is C, so it needs no GIL. It then passes the signal on to ours.
    faulthandler.register(signal.SIGURG, stacks, all_threads=True, chain=True)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGURG))


def _describe_thread(ident: int, frame: "FrameType | None") -> str:
    lines = ["Thread 0x" + format(ident, "08x") + " (most recent call first):\n"]
    while frame:
        code = frame.f_code
        lines.append('  File "' + code.co_filename + '", line ' + str(frame.f_lineno) + " in " + code.co_name + "\n")
        frame = frame.f_back
    return "".join(lines)


def _answer_event(prefix: str) -> None:
    """Windows has no signal to spare, so a thread waits for the event that `request_stack` sets."""
    import _thread
    import ctypes

    def answer() -> None:
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        frame = frames.pop(main, None)
        threads = [_describe_thread(ident, other) for ident, other in frames.items()] + [_describe_thread(main, frame)]
        with open(prefix + ".stack", "ab") as stacks:
            stacks.write("\n".join(threads).encode("utf-8", "replace"))
        handled = sys._current_exceptions().get(main) if hasattr(sys, "_current_exceptions") else None
        _report_exception(prefix, handled[1] if isinstance(handled, tuple) else handled, frame)

    def serve() -> None:
        while kernel.WaitForSingleObject(ctypes.c_void_p(event), -1) == 0:
            try:
                answer()
            except Exception:
                continue

    main = _thread.get_ident()
    kernel = vars(ctypes)["WinDLL"]("kernel32")
    kernel.CreateEventW.restype = ctypes.c_void_p
    event = kernel.CreateEventW(None, False, False, "Global\\ddpctl-stack-" + str(os.getpid()))
    _thread.start_new_thread(serve, ())


def _install() -> None:
    prefix = os.environ.pop("DDPCTL_STACK_FILE", "")
    if prefix:
        try:
            prefix = os.path.abspath(prefix)
            (_answer_event if os.name == "nt" else _answer_signals)(prefix)
            _replace(prefix + ".pid", str(os.getpid()))
        except Exception:
            pass


if __name__ == "sitecustomize":
    _leave_paths()
    _install()
    # The user's own takes our place. If there is none, `site` expects exactly the error that this raises.
    _kept_alive = sys.modules.pop("sitecustomize")
    __import__("sitecustomize")
