"""Fetching a model from the Hugging Face hub."""

import os
from typing import Any

from launcher.contract.checkpoint import MODEL_FILES, weight_files
from launcher.contract.errors import Finding, Refused


def fetch_settings(name: str, bar: Any = None) -> str:
    """Fetch all but the weights into the hub's own cache, and return the folder, which is named after its commit."""
    import huggingface_hub as hub

    # The commit is that of a file, because a mirror may describe a newer one than it holds.
    commit = os.path.basename(os.path.dirname(hub.hf_hub_download(name, "config.json", tqdm_class=bar)))
    return str(hub.snapshot_download(name, revision=commit, allow_patterns=list(MODEL_FILES), tqdm_class=bar))


def download(name: str) -> str:
    """Fetch the whole model on the host that serves it, where no controller sends it, and return its folder."""
    import huggingface_hub as hub

    try:
        folder = fetch_settings(name)
        revision = os.path.basename(folder)
        if not set(weight_files(folder)) <= set(os.listdir(folder)):
            for file in weight_files(folder, hub.list_repo_files(name, revision=revision)):
                hub.hf_hub_download(name, file, revision=revision)
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        remedy = "check `model`; a gated one needs HF_TOKEN in `secrets`, and HF_HOME in `env` chooses the disk"
        raise Refused(Finding(f"cannot fetch {name}: {reason}", remedy)) from error
    return folder
