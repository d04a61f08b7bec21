"""Lets a supervisor ask a rank for its stack. Python loads this by itself, before the user's script.

With P for the value of DDPCTL_STACK_FILE, P.pid names this process once it can answer. There are two ways to ask.

`System.wake_hook` wakes a thread, which needs the GIL. It replaces P.exception, hiding the values of the variables that
DDPCTL_HIDE names, and appends the stacks of all threads to P.stack, in faulthandler's format with the main thread last.

`System.request_stack` is the last resort. Its signal needs no GIL, but appends only the stack of the thread that it
interrupts: the main one, unless that blocks it.

It also keeps a script that has finished from aborting as it exits: see `_let_gloo_finish`.

Extensions are the modules of the package `_ddpctl`, beside this file. DDPCTL_HOOKS lists the ones to load, with commas:
the supervisor sets it to the value that the process's plan has, followed by `EXTENSIONS` of `host/runs/stacks.py`. Each
one's `install()` runs at start-up, in the rank and in every Python that it starts. For later moments it uses
`after_import` and `around_init` of that package. The user's `sys.path` does not change, so an extension imports its
siblings relatively, and nothing from `launcher`.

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
GLOO_TIMEOUT = 5.0  # seconds
POLL = 0.2  # seconds between reads of the wake FIFO, where it has to be a plain file
# The module `signal` would import a dozen others.
signal = __import__("_signal" if "_signal" in sys.builtin_module_names else "signal")


def _remove_own_folder_from_paths() -> None:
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
    """Hides the forms that `secret_forms` of `host/runs/lines.py` lists."""
    import json

    lines = [part for secret in secrets for line in secret.splitlines() for part in (line, line.strip())]
    forms = []
    for line in (line for line in lines if len(line) >= MIN_SECRET):
        forms += [line, json.dumps(line)[1:-1], json.dumps(line, ensure_ascii=False)[1:-1]]
        forms += [repr(line)[1:-1], repr(line + '"')[1:-2], ascii(line)[1:-1], repr(os.fsencode(line))[2:-1]]
    for form in sorted(forms, key=len, reverse=True):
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
            while os.path.samestat(os.fstat(wake_fifo), identity):
                if os.read(wake_fifo, 256):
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
    path = prefix + ".bell"  # the wake FIFO; running jobs of earlier releases have it under this name
    try:
        os.mkfifo(path + ".new", 0o600)
    except OSError:  # some file systems have no FIFOs
        pass
    wake_fifo = os.open(path + ".new", os.O_RDWR | os.O_CREAT, 0o600)
    os.replace(path + ".new", path)
    identity = os.fstat(wake_fifo)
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
    """Waits at exit until none of Gloo's threads is running.

    They need the GIL to free a finished collective. One that still waits for it when Python shuts down aborts the
    process, and `destroy_process_group` does not end them while anything else refers to the group. Sleeping releases
    the GIL, so a thread that is not running after that is idle, or is waiting for a peer.
    """
    if "torch.distributed" not in sys.modules:
        return
    try:
        deadline = time.monotonic() + GLOO_TIMEOUT
        time.sleep(0.005)
        while _gloo_is_running() and time.monotonic() < deadline:
            time.sleep(0.005)
    except OSError:  # no /proc
        time.sleep(0.1)


def _install() -> None:
    atexit.register(_let_gloo_finish)  # registered first, so it runs after the script's own handlers
    prefix = os.environ.pop("DDPCTL_STACK_FILE", "")
    secrets = [os.environ.get(name, "") for name in os.environ.pop("DDPCTL_HIDE", "").split(",")]
    if prefix:
        try:
            prefix = os.path.abspath(prefix)
            (_listen_on_windows if os.name == "nt" else _listen_on_posix)(prefix, secrets)
            _replace(prefix + ".pid", str(os.getpid()))
        except Exception:
            pass


def _import_extensions() -> "Callable[[], None]":
    """Imports their package, while this folder is still on the path. Returns what loads them."""
    names = [name for name in os.environ.get("DDPCTL_HOOKS", "").split(",") if name]
    try:
        package = __import__("_ddpctl") if names else None
    except Exception:  # they need Python 3.7
        package = None
    return lambda: package.load(names) if package else None


if __name__ == "sitecustomize":
    _load_extensions = _import_extensions()
    _remove_own_folder_from_paths()
    _install()
    _load_extensions()
    # Load the user's own sitecustomize in place of this one. If there is none, `site` ignores the ImportError.
    _kept_alive = sys.modules.pop("sitecustomize")
    __import__("sitecustomize")
