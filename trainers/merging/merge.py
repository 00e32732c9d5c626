"""Writes the base's files again, with the same names inside and out, and the trained weights in."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import PreTrainedModel

from trainers.checkpoints.tensor_files import save_tensors
from trainers.merging.changes import Change
from trainers.merging.placing import place_changes
from trainers.modeling.stored_names import Destination, StoredNames
from trainers.storage.model_files import INDEX_FILE, SINGLE_FILE
from trainers.storage.stored_tensors import StoredTensors

SAMPLED_TENSORS = 16


class Merge:
    """Making one reads only the files' headers, and checks that every change has its place."""

    def __init__(
        self,
        skeleton: PreTrainedModel,
        base: StoredTensors,
        trained: StoredTensors,
        changes: dict[str, Change],
        dtype: torch.dtype,
        *,
        keep_ties: bool,
        quantized: dict[str, Change],
    ) -> None:
        """`quantized` holds the weights that training saw in place of the stored ones."""
        self._base, self._trained, self.dtype = base, trained, dtype
        self._commonest = base.commonest_dtype
        names, known = StoredNames(skeleton), skeleton.state_dict().keys()
        destinations = {name: names.destination(name) for name in base.shapes}
        self._sources = {name: name for name in base.shapes}
        self.untied = False
        changes = dict(changes)
        for tied in _tied_weights(skeleton):
            stored = {d.key: name for name, d in destinations.items() if d.key in tied}
            changed = [changes[key] for key in tied if key in changes]
            if not (changed and stored):
                continue
            if keep_ties and len(changed) == 1:
                others = {key: change for key, change in changes.items() if key not in tied}
                changes = others | dict.fromkeys(stored, changed[0])
                continue
            # PEFT trains a copy of a saved module, so embeddings and head have gone separate ways.
            self.untied = True
            for key in tied - stored.keys():
                self._sources[key] = next(iter(stored.values()))
                destinations[key] = Destination(key)
        used = {name: d for name, d in destinations.items() if d.key in known}
        shapes = {name: base.shapes[self._sources[name]] for name in used}
        self._patches = place_changes(changes, used, shapes, names)
        self._quantized = place_changes(quantized, used, shapes, names)
        self._files: dict[str, list[str]] = defaultdict(list)
        for name, source in self._sources.items():
            self._files[base.files[source].name].append(name)
        self._added_squares = self._error_squares = 0.0
        self.file_count, self.changed_count = len(self._files), len(self._patches)
        self.tensor_count = len(self._sources)

    @property
    def size(self) -> int:
        """Of the result, in bytes, nearly."""
        return sum(
            self._base.shapes[source].numel()
            * (self._written_dtype(source) or torch.int64).itemsize
            for source in self._sources.values()
        )

    @property
    def rounding(self) -> float:
        """The norm of what rounding did to the sums, over that of the LoRA update."""
        return math.sqrt(self._error_squares / self._added_squares) if self._added_squares else 0.0

    def sample_rounding(self) -> float:
        """What `rounding` will be, judged by a few of the tensors."""
        names = sorted(self._patches, key=lambda name: hashlib.sha256(name.encode()).digest())
        for name in names[:SAMPLED_TENSORS]:
            self._merged(name)
            self._base.release()
        share = self.rounding
        self._added_squares = self._error_squares = 0.0
        return share

    def write(self, folder: Path) -> Iterator[int]:
        """Gives the number of files done, after each."""
        total = 0
        for done, (file, names) in enumerate(self._files.items(), 1):
            tensors = {name: self._merged(name) for name in names}
            total += sum(tensor.nbytes for tensor in tensors.values())
            save_tensors(folder / file, tensors)
            tensors.clear()
            self._base.release()
            self._trained.release()
            yield done
        if list(self._files) != [SINGLE_FILE]:
            weight_map = {name: file for file, names in self._files.items() for name in names}
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))

    def _written_dtype(self, source: str) -> torch.dtype | None:
        stored = self._base.dtypes[source]
        if stored == torch.float32 != self._commonest:
            return stored  # The few that a 16-bit model keeps wide need it.
        return self.dtype if stored or self._base.is_quantized(source) else None

    def _merged(self, name: str) -> torch.Tensor:
        source = self._sources[name]
        original = self._base.read(source)
        dtype, patch = self._written_dtype(source) or original.dtype, self._patches.get(name)
        if quantized := self._quantized.get(name):
            original = original.to(torch.float32, copy=True)
            for where, values, _ in quantized():
                original[where] = values.float()
        merged = original.to(dtype, copy=patch is not None or source != name)
        for where, values, replaces in patch() if patch else ():
            exact = values if replaces else original[where].float() + values
            merged[where] = exact.to(dtype)
            if not replaces:
                self._added_squares += float(values.square().sum())
                self._error_squares += float((merged[where] - exact).square().sum())
        return merged


def _tied_weights(skeleton: PreTrainedModel) -> list[set[str]]:
    names: dict[int, set[str]] = defaultdict(set)
    for name, parameter in skeleton.named_parameters(remove_duplicate=False):
        names[id(parameter)].add(name)
    return [group for group in names.values() if len(group) > 1]
