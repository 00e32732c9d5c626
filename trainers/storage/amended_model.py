"""A base with more tokens or scaled RoPE, as a folder in this node's cache.

Every engine, merge and export then reads it like any other. Unchanged files are links to the base's.
"""

import copy
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock

from trainers.job import ModelSpec
from trainers.storage.stores import cache_folder

CONFIG_FILE = "config.json"


def text_part(settings: dict[str, Any]) -> dict[str, Any]:
    return settings.get("text_config") or settings


def config_overrides(settings: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """For the text part of a config.json, in the spelling that the file has."""
    text = text_part(settings)
    changes: dict[str, Any] = {}
    if spec.vocabulary and spec.vocabulary > text["vocab_size"]:
        changes["vocab_size"] = spec.vocabulary
    key = "rope_parameters" if text.get("rope_parameters") else "rope_scaling"
    rope = text.get(key) or {}
    if spec.rope_scaling and (rope.get("rope_type"), rope.get("factor")) != spec.rope_scaling:
        (kind, factor), positions = spec.rope_scaling, text["max_position_embeddings"]
        changes[key] = {**rope, "rope_type": kind, "factor": factor}
        if kind == "yarn":
            changes[key]["original_max_position_embeddings"] = positions
        changes["max_position_embeddings"] = int(positions * factor)
    return changes


def amended_settings(settings: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    text_part(amended := copy.deepcopy(settings)).update(config_overrides(settings, spec))
    return amended


def amended(folder: Path, spec: ModelSpec, *, weights: bool) -> Path:
    """The folder itself, if it needs no change."""
    if not (spec.vocabulary or spec.rope_scaling):
        return folder
    settings = json.loads((folder / CONFIG_FILE).read_bytes())
    if not (changes := config_overrides(settings, spec)):
        return folder
    files = sorted(file for file in folder.iterdir() if file.is_file())
    files = [file for file in files if weights or file.suffix != ".safetensors"]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    key = hashlib.sha256(json.dumps([stamps, changes]).encode()).hexdigest()[:32]
    (home := cache_folder() / "amended").mkdir(parents=True, exist_ok=True)
    with FileLock(home / f"{key}.lock"):
        if not (home / key).exists():
            with tempfile.TemporaryDirectory(dir=home, prefix=".") as scratch:
                (draft := Path(scratch, key)).mkdir()
                (draft / CONFIG_FILE).write_text(json.dumps(amended_settings(settings, spec)))
                for file in files:
                    if "vocab_size" in changes and file.suffix == ".safetensors":
                        rows = text_part(settings)["vocab_size"]
                        _grow_tables(file, draft / file.name, rows, changes["vocab_size"])
                    if not (draft / file.name).exists():
                        (draft / file.name).symlink_to(file.absolute())
                draft.rename(home / key)
    return home / key


def _grow_tables(source: Path, target: Path, rows: int, wanted: int) -> None:
    """New rows are the mean of the others, as transformers makes them. Writes nothing if it has no table."""
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    with safe_open(source, "pt") as file:
        names, grown = list(file.keys()), {}
        for name in (n for n in names if file.get_slice(n).get_shape()[:1] == [rows]):
            table = file.get_tensor(name)
            if not table.is_floating_point():  # DeepSeek V4 routes some layers by the token.
                row = table[-1]
            elif any(part.isdigit() for part in name.split(".")):
                continue  # A layer's matrix may be as tall by chance.
            else:  # In float64, so that every node gets the same.
                row = (
                    torch.stack([part.double().sum(0) for part in table.split(4096)]).sum(0) / rows
                )
            grown[name] = torch.cat([table, row.to(table.dtype).expand(wanted - rows, *row.shape)])
        if grown:
            tensors = {name: file.get_tensor(name) for name in names if name not in grown}
            save_file(tensors | grown, target, file.metadata())
