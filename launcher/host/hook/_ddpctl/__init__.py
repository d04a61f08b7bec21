"""The hook's extensions, and the moments at which they can run. `sitecustomize.py` says how they are loaded."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

    InitWrapper = Callable[[Callable[..., Any], dict[str, Any]], Any]

HOOK_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# It is complete before `torch.distributed` and others copy names from it, so they all get what is replaced there.
C10D = "torch.distributed.distributed_c10d"


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """Calls `callback` with the module `name` once the script has imported it, or now if it already has."""
    if name in sys.modules:
        _guarded(callback, sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, callback))


def around_init(wrapper: InitWrapper) -> None:
    """Has `wrapper(init, arguments)` run in place of `init_process_group`, and call `init(**arguments)` itself.

    `arguments` holds what the script passed, by name. What `wrapper` raises goes to the script. The wrapper that was
    added last runs first.
    """

    def replace(c10d: Any) -> None:
        import functools
        import inspect

        init = c10d.init_process_group

        @functools.wraps(init)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            try:
                arguments = dict(inspect.signature(init).bind(*args, **kwargs).arguments)
            except TypeError:
                arguments = None
            return init(*args, **kwargs) if arguments is None else wrapper(init, arguments)

        c10d.init_process_group = init_process_group

    after_import(C10D, replace)


def load(names: Sequence[str]) -> None:
    _guarded(_follow_children)
    for name in names:
        _guarded(_install, name)


def _install(name: str) -> None:
    __import__(__name__ + "." + name, fromlist=["install"]).install()


def _guarded(function: Callable[..., object], *args: object) -> None:
    try:
        function(*args)
    except Exception as error:
        print(f"ddpctl: a part of the start-up hook failed, and the job goes on without it: {error!r}", file=sys.stderr)


def _follow_children() -> None:
    """Puts the hook on the PYTHONPATH of this process's children, and leaves `os.environ` as the user set it."""

    def with_hook(path: str | None) -> str:
        return os.pathsep.join(filter(None, [HOOK_FOLDER, path]))

    def replace(subprocess: Any) -> None:
        import functools

        init = subprocess.Popen.__init__

        @functools.wraps(init)
        def start(self: Any, *args: Any, **kwargs: Any) -> None:
            env = kwargs.get("env")
            if env and "DDPCTL_HOOKS" in env:  # launchers pass a copy of `os.environ`
                kwargs["env"] = {**env, "PYTHONPATH": with_hook(os.fsdecode(env.get("PYTHONPATH", "")))}
            init(self, *args, **kwargs)

        subprocess.Popen.__init__ = start

    os.putenv("PYTHONPATH", with_hook(os.environ.get("PYTHONPATH")))
    after_import("subprocess", replace)


class _ImportWatch:
    """A finder that leaves one module to the finders after it, and runs a callback when that module has run."""

    def __init__(self, name: str, callback: Callable[[Any], object]) -> None:
        self._name, self._callback = name, callback
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module"):
            return spec
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:  # a loader may serve many modules
                # A new list, since another thread's import may be going through the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                _guarded(self._callback, module)

        loader.exec_module = exec_module
        return spec
