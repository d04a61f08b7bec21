"""A model that the controller can read: a folder, or a repository on the Hugging Face hub."""

import fnmatch
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.contract.checkpoint import MODEL_FILES, Checkpoint, Tensor, read_checkpoint, read_json, weight_files
from launcher.contract.errors import Finding, Refused
from launcher.contract.events import Listener, Progress

_FORMAT = "a model needs config.json, its tokenizer, and weights as model*.safetensors"


@dataclass(frozen=True)
class Source:
    name: str  # a hub name or an absolute path
    folder: Path
    version: str
    checkpoint: Checkpoint
    downloaded: bool = True  # if not, the tensors' offsets are unknown


def small_files(folder: Path) -> list[Path]:
    """A model's settings and tokenizer."""
    found = (path for path in folder.iterdir() if path.is_file() and not path.name.endswith(".index.json"))
    return sorted(path for path in found if any(fnmatch.fnmatch(path.name, pattern) for pattern in MODEL_FILES))


def open_folder(folder: Path) -> Source:
    checkpoint = _read(folder, str(folder))
    names = sorted({tensor.file for tensor in checkpoint.tensors})
    files = [*small_files(folder), *(folder / name for name in names)]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return Source(str(folder), folder, hashlib.sha256(repr(stamps).encode()).hexdigest()[:12], checkpoint)


def open_hub(name: str) -> Source:
    """Fetches only settings and headers, so that a model can be refused before its weights are downloaded."""
    import huggingface_hub as hub

    try:
        folder = Path(hub.snapshot_download(name, allow_patterns=list(MODEL_FILES), tqdm_class=_bar(lambda _: None)))
        if all((folder / file).exists() for file in weight_files(str(folder))):
            return Source(name, folder, folder.name[:12], _read(folder, name))
        headers = hub.get_safetensors_metadata(name, revision=folder.name).files_metadata
        config = read_json(str(folder / "config.json"))
    except Refused:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        raise Refused(_explain(name, error)) from error
    tensors = tuple(
        Tensor(key, info.dtype, tuple(info.shape), info.data_offsets[1] - info.data_offsets[0], file)
        for file, header in headers.items()
        for key, info in header.tensors.items()
    )
    return Source(name, folder, folder.name[:12], Checkpoint(config, tensors), downloaded=False)


def download(source: Source, listener: Listener) -> Source:
    """Into the hub's own cache, where other programs find it too."""
    if source.downloaded:
        return source
    import huggingface_hub as hub

    task, total, done = f"downloading {source.name}", sum(tensor.size for tensor in source.checkpoint.tensors), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        listener(Progress(task, min(done, total - 1), total))

    try:
        for file in weight_files(str(source.folder)):
            hub.hf_hub_download(source.name, file, revision=source.folder.name, tqdm_class=_bar(advance))
    except Exception as error:
        raise Refused(_explain(source.name, error)) from error
    listener(Progress(task, total, total))
    return Source(source.name, source.folder, source.version, _read(source.folder, source.name))


def _read(folder: Path, name: str) -> Checkpoint:
    try:
        return read_checkpoint(str(folder))
    except (OSError, ValueError) as error:
        raise Refused(Finding(f"cannot read the model {name}: {error}", _FORMAT)) from None


def _bar(advance: Callable[[int], None]) -> Any:
    """A progress bar for the hub's client that draws nothing."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **{**settings, "disable": True})  # type: ignore[no-untyped-call]
            advance(settings.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, n: float | None = 1) -> None:
            """Bytes on the wire, which the client would otherwise report to a second bar as well."""

        def set_transfer_postfix_str(self, *args: Any, **kwargs: Any) -> None:
            """Likewise."""

    return Bar


def _explain(name: str, error: Exception) -> Finding:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return Finding(
            f"{name} is a gated model", "accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        remedy = "check `model` under [serve]; for a private model, set HF_TOKEN"
        return Finding(f"{name} is neither a folder nor a model on the hub", remedy)
    if isinstance(error, errors.NotASafetensorsRepoError):
        return Finding(f"{name} has no safetensors weights", _FORMAT)
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return Finding(f"cannot fetch {name}: {reason}", "check the name, and this machine's network and disk")
