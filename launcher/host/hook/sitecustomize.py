"""Lets a supervisor ask a rank where it stands. Python loads this by itself, before the user's script.

With P for the value of DDPCTL_STACK_FILE, P.pid names this process once it can answer. There are two ways to ask.

`System.wake_hook` wakes a thread, which needs the GIL. It replaces P.exception, hiding the values of the variables that
DDPCTL_HIDE names, and appends the stacks of all threads to P.stack, in faulthandler's format with the main thread last.

`System.request_stack` is the last resort. Its signal needs no GIL, but appends only the stack of the thread that it
interrupts: the main one, unless that blocks it.

It also keeps a script that has finished from aborting as it exits: see `_let_gloo_finish`.

This runs in the user's interpreter, of any Python 3 version: it uses no newer syntax, imports little, and lets no
failure of its own reach the job.
"""

# ruff: noqa: SIM105  (contextlib would be one more import)

import _thread
import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

MIN_SECRET = 4
MAX_FRAMES = 100  # as in faulthandler
GLOO_PATIENCE = 5.0  # seconds
POLL = 0.2  # seconds between looks at a bell that is a plain file
# The module `signal` would import a dozen others.
signal = __import__("_signal" if "_signal" in sys.builtin_module_names else "signal")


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


def _hide(text: str, secrets: "list[str]") -> str:
    lines = [line for secret in secrets for line in secret.splitlines() if len(line) >= MIN_SECRET]
    for form in sorted(lines + [repr(line)[1:-1] for line in lines], key=len, reverse=True):
        text = text.replace(form, "***")
    return text


def _report_exception(
    prefix: str, secrets: "list[str]", handled: "BaseException | None", frame: "FrameType | None"
) -> None:
    try:
        uncaught = getattr(sys, "last_value", None)
        error = handled if uncaught is None else uncaught
        flags = '"uncaught": ' + str(uncaught is not None) + ', "exiting": ' + str(_is_exiting(frame))
        text = "null"
        if error is not None:  # nothing is imported into a healthy rank
            import json
            import traceback

            lines = traceback.format_exception(type(error), error, error.__traceback__)
            text = json.dumps(_hide("".join(lines), secrets))
        _replace(prefix + ".exception", "{" + flags.lower() + ', "traceback": ' + text + "}")
    except Exception:
        pass


def _describe_thread(ident: int, frame: "FrameType | None") -> str:
    lines = ["Thread 0x" + format(ident, "016x") + " (most recent call first):\n"]
    while frame and len(lines) <= MAX_FRAMES:
        code = frame.f_code
        lines.append('  File "' + code.co_filename + '", line ' + str(frame.f_lineno) + " in " + code.co_name + "\n")
        frame = frame.f_back
    return "".join(lines) + ("  ...\n" if frame else "")


def _answer_in_thread(prefix: str, secrets: "list[str]", wait: "Callable[[], bool]") -> None:
    def answer(me: int) -> None:
        frames = sys._current_frames()
        del frames[me]
        frame = frames.pop(main, None)
        threads = [_describe_thread(ident, other) for ident, other in frames.items()] + [_describe_thread(main, frame)]
        handled = sys._current_exceptions().get(main) if hasattr(sys, "_current_exceptions") else None
        _report_exception(prefix, secrets, handled[1] if isinstance(handled, tuple) else handled, frame)
        with open(prefix + ".stack", "ab") as stacks:
            stacks.write("\n".join(threads).encode("utf-8", "replace"))

    def serve() -> None:
        me = _thread.get_ident()
        started.release()
        if hasattr(signal, "pthread_sigmask"):  # the job's signals are for the job's threads
            signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
        while wait():
            try:
                answer(me)
            except Exception:
                pass

    main, started = _thread.get_ident(), _thread.allocate_lock()
    started.acquire()
    _thread.start_new_thread(serve, ())  # not `threading`, where the script would see it
    started.acquire(True, 5)  # a thread that first runs while Python shuts down can crash it


def _listen_on_windows(prefix: str, secrets: "list[str]") -> None:
    import ctypes

    kernel = vars(ctypes)["WinDLL"]("kernel32")
    kernel.CreateEventW.restype = ctypes.c_void_p
    event = ctypes.c_void_p(kernel.CreateEventW(None, False, False, "Global\\ddpctl-stack-" + str(os.getpid())))
    _answer_in_thread(prefix, secrets, lambda: kernel.WaitForSingleObject(event, -1) == 0)


def _listen_on_posix(prefix: str, secrets: "list[str]") -> None:
    import faulthandler

    def wait() -> bool:
        try:
            while os.path.samestat(os.fstat(bell), identity):
                if os.read(bell, 256):
                    return True
                time.sleep(POLL)
        except OSError:
            pass
        faulthandler.unregister(signal.SIGURG)  # its descriptor may by now be one of the script's files
        return False

    stacks = os.open(prefix + ".stack", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    # Either option can crash the job. `all_threads` reads frames that a running thread may be freeing. `chain` lets
    # the handler interrupt itself, until its small stack overflows into the heap.
    faulthandler.register(signal.SIGURG, stacks, all_threads=False, chain=False)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGURG))
    try:
        os.mkfifo(prefix + ".bell.new", 0o600)
    except OSError:  # some file systems have no FIFOs
        pass
    bell = os.open(prefix + ".bell.new", os.O_RDWR | os.O_CREAT, 0o600)
    os.replace(prefix + ".bell.new", prefix + ".bell")
    identity = os.fstat(bell)
    _answer_in_thread(prefix, secrets, wait)


def _gloo_is_running() -> bool:
    for thread in os.listdir("/proc/self/task"):
        try:
            with open("/proc/self/task/" + thread + "/stat", "rb") as file:
                if b"(pt_gloo_runloop) R" in file.read():
                    return True
        except OSError:  # it has just ended
            pass
    return False


def _let_gloo_finish() -> None:
    """Gloo's threads need the GIL to free a finished collective. One that still waits for it when Python shuts down
    aborts the process, and `destroy_process_group` does not end them while anything else refers to the group.

    While we sleep they can have the GIL, so those that sleep too are idle, or wait for a peer.
    """
    if "torch.distributed" not in sys.modules:
        return
    try:
        deadline = time.monotonic() + GLOO_PATIENCE
        time.sleep(0.005)
        while _gloo_is_running() and time.monotonic() < deadline:
            time.sleep(0.005)
    except OSError:  # no /proc
        time.sleep(0.1)


def _install() -> None:
    atexit.register(_let_gloo_finish)  # first in, so it runs after the script's own
    prefix = os.environ.pop("DDPCTL_STACK_FILE", "")
    secrets = [os.environ.get(name, "") for name in os.environ.pop("DDPCTL_HIDE", "").split(",")]
    if prefix:
        try:
            prefix = os.path.abspath(prefix)
            (_listen_on_windows if os.name == "nt" else _listen_on_posix)(prefix, secrets)
            _replace(prefix + ".pid", str(os.getpid()))
        except Exception:
            pass


if __name__ == "sitecustomize":
    _leave_paths()
    _install()
    # The user's own takes our place. If there is none, `site` expects exactly the error that this raises.
    _kept_alive = sys.modules.pop("sitecustomize")
    __import__("sitecustomize")
