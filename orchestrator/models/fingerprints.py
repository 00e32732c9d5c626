"""Digests that tell one model's weights, or its tokenizer, from another's, wherever they lie."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.files.findings import recall, remember
from orchestrator.files.remote import store_at
from trainers.job import ModelSpec
from trainers.storage.model_files import weight_files

SAMPLE_BYTES, FILE_SAMPLES, TENSOR_SAMPLES = 4096, 64, 3
# A file up to this size is read whole. No safetensors header is larger, either.
SMALL_FILE = 100_000_000
THREADS = 16
# Normalizers and the rules for splitting show only in what becomes of a text.
PROBE = " It's 12345.67,\tÉcole ﬁn e\u0301\r\n\n  camelCase_x(y) 日本語 Привет 🙂 "

Read = Callable[[list[int], int], list[bytes]]
"""Takes offsets, and the length to read at each."""


def files_fingerprint(spec: ModelSpec, settings: dict[str, Any]) -> str:
    """The config, and a few places in each file. Every record has it."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for path in weight_files(spec.folder):
        with _reading(spec, path) as (size, read):
            offsets = [size * sample // FILE_SAMPLES for sample in range(FILE_SAMPLES)]
            digest.update(b"".join([str(size).encode(), *read(offsets, SAMPLE_BYTES)]))
    return digest.hexdigest()


def tensors_fingerprint(spec: ModelSpec) -> str:
    """Places in every tensor, since a merge may change only one."""
    # A store is slow at this, and its copy here moves to another folder when a file there changes.
    key = hashlib.sha256(f"tensors of {spec.folder}".encode()).hexdigest()
    if spec.uri and isinstance(known := recall(key), str):
        return known
    with ThreadPoolExecutor(THREADS) as pool:
        digests = pool.map(partial(_file_digest, spec), weight_files(spec.folder))
        fingerprint = hashlib.sha256(b"".join(digests)).hexdigest()
    if spec.uri:
        remember(key, fingerprint)
    return fingerprint


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """Of what it does and not of its files, which each version of transformers spells anew."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    merges = json.loads(backend.to_str())["model"].get("merges") if backend else None
    ends = [tokenizer.bos_token_id, tokenizer.eos_token_id]
    parts = [tokenizer.get_vocab(), merges, ends, tokenizer.encode(PROBE, verbose=False)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _file_digest(spec: ModelSpec, path: Path) -> bytes:
    with _reading(spec, path) as (size, read):
        if size <= SMALL_FILE:
            return hashlib.sha256(read([0], size)[0]).digest()
        length = int.from_bytes(read([0], 8)[0], "little")
        header = read([8], min(length, SMALL_FILE))[0]
        try:
            offsets = [8 + length + offset for offset in _sampled_offsets(json.loads(header))]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"model.path: {path} is damaged. Copy it again.") from None
        digest = hashlib.sha256(header)
        for part in read(sorted(offsets), SAMPLE_BYTES):
            digest.update(part)
        return digest.digest()


def _sampled_offsets(header: dict[str, Any]) -> Iterator[int]:
    for name, tensor in header.items():
        if name != "__metadata__":
            (start, end), shape = tensor["data_offsets"], tensor["shape"]
            # Fused experts are trained each by itself.
            wanted = max(TENSOR_SAMPLES, shape[0] if len(shape) == 3 else 0)
            count = min(wanted, -((start - end) // SAMPLE_BYTES))
            yield from (start + (end - start) * sample // count for sample in range(count))


@contextmanager
def _reading(spec: ModelSpec, path: Path) -> Iterator[tuple[int, Read]]:
    """The size of a weight file, here or at the store, and a way to read parts of it."""
    if path.is_file():
        with path.open("rb") as file:
            yield (
                path.stat().st_size,
                lambda offsets, length: [os.pread(file.fileno(), length, at) for at in offsets],
            )
        return
    if spec.uri:
        with store_at(spec.uri) as store:
            if entry := store.entry(path.name):
                yield entry.size, partial(store.read_parts, path.name)
                return
    raise InputError(
        f"model.path: {spec.uri or spec.folder}/{path.name} is missing. raysft reads safetensors "
        "weights only; convert others by loading the model in transformers and saving it again."
    )
