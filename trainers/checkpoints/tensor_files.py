"""Writes and reads named tensors as safetensors files, of which a rank holds one at a time."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from trainers.distributed.ranks import Ranks
from trainers.storage.checksums import WrittenFiles

LARGEST_FILE, SMALLEST_FILE = 2**31, 2**24


@dataclass(frozen=True)
class Pending:
    """A tensor yet to be gathered."""

    size: int
    gather: Callable[[], torch.Tensor]


def copies_of(
    tensors: Mapping[str, Pending], ranks: Ranks, holder: int = 0
) -> dict[str, torch.Tensor]:
    """A collective. Only the holder gets them, in host memory."""
    held = {}
    for name, pending in tensors.items():
        tensor = pending.gather()
        if ranks.rank == holder:
            held[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    return held


def save_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata={"format": "pt"})
    # safetensors writes through a private temporary file; colleagues should read results too.
    path.chmod(path.parent.stat().st_mode & 0o666)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_shards(
    folder: Path, stem: str, tensors: Mapping[str, Pending], ranks: Ranks, written: WrittenFiles
) -> None:
    """In transformers' layout: numbered files and an index. The ranks take turns to write."""
    total = sum(pending.size for pending in tensors.values())
    limit = min(LARGEST_FILE, max(SMALLEST_FILE, total // (8 * ranks.size)))
    shards: list[dict[str, Pending]] = []
    room = 0
    for name, pending in tensors.items():
        if pending.size > room or not shards:
            shards.append({})
            room = limit
        shards[-1][name] = pending
        room -= pending.size
    weight_map = {}
    for index, shard in enumerate(shards):
        file_name = f"{stem}-{index + 1:05}-of-{len(shards):05}.safetensors"
        if held := copies_of(shard, ranks, holder=index % ranks.size):
            save_tensors(folder / file_name, held)
            written.add(folder / file_name)
        del held
        weight_map.update(dict.fromkeys(shard, file_name))
    if ranks.rank == 0:
        listing = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(listing, indent=2))


@contextmanager
def read_folder(folder: Path) -> Iterator[dict[str, Callable[[], torch.Tensor]]]:
    """Each tensor in the folder's files, to be read when called."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(p, "pt")) for p in folder.glob("*.safetensors")]
        yield {name: partial(file.get_tensor, name) for file in files for name in file.keys()}  # noqa: SIM118
