"""Finds a model's files on this node, downloading them when they are not there."""

import json
import socket
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)
from huggingface_hub.utils import filter_repo_objects, tqdm

from trainers.events import WorkerError
from trainers.job import ModelSpec
from trainers.storage.amended_model import amended
from trainers.storage.outages import DISK_ERRORS, Patience, StoreDown, StoreRefused
from trainers.storage.stores import Store, cached_copy, copy_folder

DESCRIPTION_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
# Subfolders hold other formats of the same weights: ONNX, the publisher's own, and so on.
OTHER_FORMATS = ["*/*", "consolidated*"]
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
# A mistyped folder on a machine without a network should not cost a minute.
WEIGHTS_PATIENCE, DESCRIPTION_PATIENCE = 60.0, 3.0
LASTING = (OfflineModeIsEnabled, LocalEntryNotFoundError, HFValidationError)


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the folder should hold, whether or not it does."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [folder / SINGLE_FILE]
    shards = json.loads((folder / INDEX_FILE).read_text())["weight_map"].values()
    return [folder / name for name in sorted(set(shards))]


def download(hub_id: str, revision: str | None, *, weights: bool, offline: bool = False) -> Path:
    """The hub's client repeats few of its requests, and keeps each file that it has finished."""
    patience = Patience(0 if offline else WEIGHTS_PATIENCE if weights else DESCRIPTION_PATIENCE)

    class Progress(tqdm):
        def update(self, n: float | None = 1) -> Any:
            if n:
                patience.reached(_files_cached(hub_id, revision))
            return super().update(n)

    fetch = partial(
        snapshot_download,
        hub_id,
        revision=revision,
        local_files_only=offline,
        tqdm_class=Progress,
        **_patterns(weights=weights),
    )
    return Path(patience.tried(fetch, _is_outage))


def copy_from_store(uri: str, *, weights: bool, version: str | None = None) -> Path:
    """`version` names the copy that the driver made, which the store must still match."""
    store = Store(uri)
    files = {name: entry for name, entry in store.listing().items() if "/" not in name}
    if not files:
        raise StoreRefused(f"{uri} holds no files.")
    if version not in (None, copy_folder(store, files).parent.name):
        raise WorkerError(f"model.path: {uri} has changed since this command began.")
    wanted = filter_repo_objects(files, **_patterns(weights=weights))
    # Weights come last, as a worker that finds them takes the copy for whole.
    return cached_copy(store, files, sorted(wanted, key=lambda name: name.endswith(".safetensors")))


def folder_with_weights(spec: ModelSpec) -> Path:
    return amended(_published_folder(spec), spec, weights=True)


def _published_folder(spec: ModelSpec) -> Path:
    """File locks make the workers of a node download each file once."""
    if spec.origin is None or all(file.exists() for file in weight_files(spec.folder)):
        return spec.folder
    if spec.uri:
        return copy_from_store(spec.uri, weights=True, version=spec.folder.parent.name)
    try:
        return download(spec.origin, spec.revision, weights=True)
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        cause, node = _first_cause(error), f"the node {socket.gethostname()}"
        words = " ".join(str(cause).split())[:300].rstrip(".")
        if _is_outage(error):
            raise StoreDown(f"{spec.origin} could not be downloaded: {words}.") from error
        if isinstance(cause, HfHubHTTPError):
            raise WorkerError(
                f"model.path: the hub does not give {spec.origin} to {node} (status "
                f"{cause.response.status_code}). For a private or gated model, set HF_TOKEN on every node."
            ) from None
        if getattr(cause, "errno", None) in DISK_ERRORS:  # Another node may not have it.
            raise
        raise WorkerError(
            f"model.path: {node} cannot download {spec.origin}: {words}. Check HF_HOME and "
            "HF_HUB_OFFLINE there."
        ) from None


def _patterns(*, weights: bool) -> dict[str, Any]:
    wanted = DESCRIPTION_PATTERNS + (["*.safetensors", "adapter_model.bin"] if weights else [])
    return {"allow_patterns": wanted, "ignore_patterns": OTHER_FORMATS}


def _files_cached(hub_id: str, revision: str | None) -> int:
    config = try_to_load_from_cache(hub_id, "config.json", revision=revision)
    return len(list(Path(config).parent.iterdir())) if isinstance(config, str) else 0


def _first_cause(error: BaseException) -> BaseException:
    """Whatever goes wrong while it looks for a file, the client says that the file is not cached."""
    if isinstance(error, LocalEntryNotFoundError):
        return error.__cause__ or error
    return error


def _is_outage(error: BaseException) -> bool:
    cause = _first_cause(error)
    if isinstance(cause, HfHubHTTPError):
        return cause.response.status_code in (408, 429) or cause.response.status_code >= 500
    if isinstance(cause, LASTING):
        return False
    of_this_machine = isinstance(cause, OSError) and cause.errno
    return not of_this_machine or isinstance(cause, ConnectionError | TimeoutError)
