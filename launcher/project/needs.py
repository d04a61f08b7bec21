"""Which frameworks a script cannot run without, read from its imports."""

import ast
from collections.abc import Iterator
from pathlib import Path

from launcher.config.model import Program

_NEEDS = {
    "mlx": "mlx",
    "mlx_lm": "mlx",
    **dict.fromkeys(("torch", "torchvision", "lightning", "pytorch_lightning", "accelerate", "deepspeed"), "torch"),
}
MAX_FILES = 50


def needs_of(program: Program, project: Path) -> tuple[str, ...] | None:
    """Finds the frameworks that a program imports outside `try` and `if`, or None if it cannot be read here."""
    if program.script:
        roots, pending = [(project / program.script).parent, project], [project / program.script]
    else:
        roots, pending = [project], _modules([project], program.module or "", "__main__")
    if not pending or not pending[0].is_file():
        known = _NEEDS.get((program.module or "").partition(".")[0])
        return (known,) if known else None
    needs: set[str] = set()
    seen: set[Path] = set()
    while pending and len(seen) < MAX_FILES and "torch" not in needs:
        file = pending.pop()
        if file not in seen:
            seen.add(file)
            for level, name in _imports(file):
                own = _modules([file.parents[level - 1]] if 0 < level <= len(file.parents) else roots, name)
                pending += own
                if not own and not level and (top := name.partition(".")[0]) in _NEEDS:
                    needs.add(_NEEDS[top])
    return tuple(sorted(needs))


def _modules(roots: list[Path], name: str, *extra: str) -> list[Path]:
    parts = name.split(".") if name else []
    stems = [root.joinpath(*parts[:end]) for root in roots for end in range(len(parts), 0, -1)]
    candidates = [
        path for stem in stems for path in (Path(f"{stem}.py"), *(stem / f"{n}.py" for n in ("__init__", *extra)))
    ]
    return [path for path in candidates if path.is_file()]


def _imports(file: Path) -> Iterator[tuple[int, str]]:
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from ((0, alias.name) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            base = f"{statement.module}." if statement.module else ""
            yield from ((statement.level, base + alias.name) for alias in statement.names)
