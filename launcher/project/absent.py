"""Why a rank did not find a path that the project has."""

import os
from pathlib import Path

from launcher.config.model import Config
from launcher.project import manifest


def remedy_for(config: Config, path: str) -> str | None:
    """Says how to get this path to the hosts, if the project has it. A package's path ends with a slash."""
    if os.path.isabs(path):
        return None
    if ".." in Path(path).parts:
        return _beside_the_script(config, path)
    project = config.project
    for part in (Path(path), *Path(path).parents[:-1]):
        target = Path(os.path.realpath(project / part))
        if (project / part).is_symlink() and target.exists() and not target.is_relative_to(project.resolve()):
            link = os.readlink(project / part)
            return (
                f"{part.as_posix()} is a link to {link}, outside the project, and the sync carries only the link:"
                " copy what it leads to into the project, or to that place on each host"
            )
    # A file that is to be written needs only its folder.
    wanted = path if (project / path).exists() else Path(path).parent.as_posix()
    if wanted != "." and (project / wanted).is_dir() and not path.endswith("/"):
        is_empty = not any(each.is_file() for each in (project / wanted).rglob("*"))
        if is_empty or (wanted != path and manifest.left_out(config, wanted)):
            return (
                f"the folder {wanted} is in the project, but the sync carries no file in it, so the hosts lack it:"
                f' make it in the script, with os.makedirs("{wanted}", exist_ok=True)'
            )
    if manifest.left_out(config, path):
        return f'{path} is in the project, but the sync left it out: add "{path}" to [sync] include'
    return _off_the_path(project, path) or _beside_the_script(config, path)


def _beside_the_script(config: Config, path: str) -> str | None:
    """Explains a path that would be right if the rank started in its script's folder."""
    program = config.job.program
    named = (program.script, program.file, *program.command[1:], *(program.args[:1] if program.command else ()))
    for script in (word for word in named if word and not os.path.isabs(word)):
        folder = Path(script).parent
        if folder.parts and os.path.exists(config.project / folder / path) and not (config.project / path).exists():
            if ".." in Path(path).parts:
                return (
                    f"{path} exists as seen from {folder.as_posix()}, but ranks start at the top of the project:"
                    " change to that folder in the script, and keep the file inside the project"
                )
            return (
                f"{path} is in {folder.as_posix()}, but ranks start at the top of the project:"
                " change to that folder in the script, or move the hosts file there"
            )
    return None


def _off_the_path(project: Path, path: str) -> str | None:
    """Explains a module of the project that Python did not look for, as when the script is in a subfolder."""
    for root in (".", "src"):
        place = project / root / path
        if place.is_file() if path.endswith(".py") else path.endswith("/") and any(place.glob("*.py")):
            found = place.relative_to(project).as_posix()
            return f"{found} is in the project, but not on Python's path: pass --env PYTHONPATH={root}"
    return None
