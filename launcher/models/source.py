"""A model that the controller can read: a folder, or a repository on the Hugging Face hub."""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from launcher.contract.checkpoint import (
    Checkpoint,
    Tensor,
    adapter_remedy,
    read_checkpoint,
    read_json,
    small_files,
    weight_files,
)
from launcher.contract.errors import Finding, Refused
from launcher.contract.events import Listener, Progress
from launcher.serve.download import fetch_settings

_FORMAT = "a model needs config.json, its tokenizer, and weights as model*.safetensors"


@dataclass(frozen=True)
class ModelSource:
    name: str  # a hub name or an absolute path
    folder: Path
    version: str
    checkpoint: Checkpoint
    downloaded: bool = True  # if not, the tensors' offsets are unknown


def open_folder(folder: Path) -> ModelSource:
    checkpoint = _read(folder, str(folder))
    names = sorted({tensor.file for tensor in checkpoint.tensors})
    files = [*map(Path, small_files(str(folder))), *(folder / name for name in names)]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return ModelSource(str(folder), folder, hashlib.sha256(repr(stamps).encode()).hexdigest()[:12], checkpoint)


def open_hub(name: str) -> ModelSource:
    """Fetches only settings and headers, so that a model can be refused before its weights are downloaded."""
    import huggingface_hub as hub

    try:
        folder = Path(fetch_settings(name, silent_bar(lambda _: None)))
        if all((folder / file).exists() for file in weight_files(str(folder))):
            return ModelSource(name, folder, folder.name[:12], _read(folder, name))
        present = hub.list_repo_files(name, revision=folder.name)
        files = weight_files(str(folder), present)
        if not set(files) & set(present):
            raise Refused(Finding(f"{name} has no safetensors weights", _FORMAT))
        with ThreadPoolExecutor(8) as pool:
            read_header = partial(hub.parse_safetensors_file_metadata, name, revision=folder.name)
            headers = dict(zip(files, pool.map(read_header, files), strict=True))
        config = read_json(str(folder / "config.json"))
    except Refused:
        raise
    except hub.errors.RemoteEntryNotFoundError as error:
        raise Refused(Finding(f"{name} has no config.json", _FORMAT)) from error
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        raise Refused(explain_hub_error(name, error)) from error
    tensors = tuple(
        Tensor(key, info.dtype, tuple(info.shape), info.data_offsets[1] - info.data_offsets[0], file)
        for file, header in headers.items()
        for key, info in header.tensors.items()
    )
    return ModelSource(name, folder, folder.name[:12], Checkpoint(config, tensors), downloaded=False)


def download(source: ModelSource, listener: Listener) -> ModelSource:
    """Downloads the weights into the hub's own cache, where other programs find it too."""
    if source.downloaded:
        return source
    import huggingface_hub as hub

    tensors = source.checkpoint.tensors
    task, total = f"downloading {source.name}", sum(tensor.size for tensor in tensors)
    finished = done = 0  # the bytes of whole files, and those with the current file's

    def report(in_file: int) -> None:
        nonlocal done
        done = max(done, finished + in_file)  # the client may keep several bars for one file
        listener(Progress(task, min(done, total - 1), total))

    try:
        for file in sorted({tensor.file for tensor in tensors}):
            hub.hf_hub_download(source.name, file, revision=source.folder.name, tqdm_class=silent_bar(report))
            finished += sum(tensor.size for tensor in tensors if tensor.file == file)
    except Exception as error:
        raise Refused(explain_hub_error(source.name, error)) from error
    listener(Progress(task, total, total))
    return ModelSource(source.name, source.folder, source.version, _read(source.folder, source.name))


def _read(folder: Path, name: str) -> Checkpoint:
    try:
        return read_checkpoint(str(folder))
    except (OSError, ValueError) as error:
        raise Refused(
            Finding(f"cannot read the model {name}: {error}", adapter_remedy(str(folder)) or _FORMAT)
        ) from None


def silent_bar(report: Callable[[int], None]) -> Any:
    """Makes a `tqdm_class` for the hub's client that draws nothing, and reports how far each bar is."""
    from tqdm.auto import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **{**settings, "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            report(int(self.n))

    Bar.set_lock(threading.RLock())  # tqdm's own lock starts a helper process on macOS
    return Bar


def explain_hub_error(name: str, error: Exception) -> Finding:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return Finding(
            f"{name} is a gated model", "accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        remedy = "check the model's name; for a private model, set HF_TOKEN"
        return Finding(f"{name} is neither a folder nor a model on the hub", remedy)
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return Finding(f"cannot fetch {name}: {reason}", "check the name, and this machine's network and disk")
