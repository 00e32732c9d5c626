"""Finds a model's files on this node, downloading them when they are not there."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download

from trainers.job import ModelSpec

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


def folder_with_weights(spec: ModelSpec) -> Path:
    """The hub's own file locks make the workers of a node download each file once."""
    if spec.hub_id is None or all(file.exists() for file in weight_files(spec.folder)):
        return spec.folder
    return download(spec.hub_id, spec.revision, weights=True)
