"""Finds a model's files on this node, downloading them when they are not there."""

import json
import socket
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from trainers.events import WorkerError
from trainers.job import ModelSpec
from trainers.stores import Store, StoreDown, StoreRefused, cached_copy

DESCRIPTION_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
# Subfolders hold other formats of the same weights: ONNX, the publisher's own, and so on.
OTHER_FORMATS = ["*/*", "consolidated*"]
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the folder should hold, whether or not it does."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [folder / SINGLE_FILE]
    shards = json.loads((folder / INDEX_FILE).read_text())["weight_map"].values()
    return [folder / name for name in sorted(set(shards))]


def download(hub_id: str, revision: str | None, *, weights: bool, offline: bool = False) -> Path:
    return Path(
        snapshot_download(
            hub_id,
            revision=revision,
            allow_patterns=DESCRIPTION_PATTERNS + (["*.safetensors"] if weights else []),
            ignore_patterns=OTHER_FORMATS,
            local_files_only=offline,
        )
    )


def copy_from_store(uri: str, *, weights: bool) -> Path:
    store = Store(uri)
    files = {name: entry for name, entry in store.listing().items() if "/" not in name}
    if not files:
        raise StoreRefused(f"{uri} holds no files.")
    patterns = DESCRIPTION_PATTERNS + (["*.safetensors"] if weights else [])
    wanted = [
        name
        for name in files
        if any(fnmatch(name, p) for p in patterns)
        and not any(fnmatch(name, p) for p in OTHER_FORMATS)
    ]
    return cached_copy(store, files, wanted)


def folder_with_weights(spec: ModelSpec) -> Path:
    """File locks make the workers of a node download each file once."""
    if spec.origin is None or all(file.exists() for file in weight_files(spec.folder)):
        return spec.folder
    if spec.uri is None:
        try:
            return download(spec.origin, spec.revision, weights=True)
        except (RepositoryNotFoundError, RevisionNotFoundError):  # Gated ones too.
            raise WorkerError(
                f"model.path: the hub does not give {spec.origin} to the node {socket.gethostname()}. "
                "For a private or gated model, set HF_TOKEN on every node."
            ) from None
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            raise StoreDown(f"{spec.origin} could not be downloaded: {str(error)[:300]}") from error
    folder = copy_from_store(spec.uri, weights=True)
    if folder.parent.name != spec.folder.parent.name:
        raise WorkerError(f"model.path: {spec.uri} has changed since this command began.")
    return folder
