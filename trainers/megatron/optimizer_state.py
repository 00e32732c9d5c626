"""Saves and restores Megatron's distributed optimizer by parameter name, without pickle.

The names that are private to megatron-core are used here and nowhere else.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainers.checkpoints.tensor_files import LARGEST_FILE, read_folder, save_tensors
from trainers.distributed.ranks import Ranks
from trainers.engines.base import MOMENTS, set_adam_steps
from trainers.megatron.parameters import Trained
from trainers.storage.checksums import WrittenFiles

KINDS = ("param", *MOMENTS)


class OptimizerState:
    """A parameter's state lies in ranges over its data-parallel group."""

    def __init__(self, optimizer: Any, trained: list[Trained], ranks: Ranks) -> None:
        parts = getattr(optimizer, "chained_optimizers", [optimizer])
        self._parts = [part for part in parts if not part.is_stub_optimizer]
        self._trained, self._ranks = trained, ranks

    def _entries(self) -> Iterator[tuple[Trained, Any, slice | None]]:
        """Each parameter with its optimizer, and the range that this rank holds, if any."""
        for part in self._parts:
            members = {parameter for buffer in part.buffers for parameter in buffer.params}
            for entry in self._trained:
                if entry.parameter not in members:
                    continue
                held = None
                if entry.parameter in part.model_param_group_index_map:
                    bounds = part._get_model_param_range_map(entry.parameter)["param"]
                    held = slice(bounds.start, bounds.end)
                yield entry, part, held

    def save(self, folder: Path, written: WrittenFiles) -> None:
        """A parameter that several ranks hold is written by each; any copy serves."""
        pending: dict[str, torch.Tensor] = {}
        size = files = 0
        for turn, (entry, part, held) in enumerate(self._entries()):
            parameter, group = entry.parameter, part.data_parallel_group
            stacked = parameter.new_zeros(len(KINDS), parameter.numel(), dtype=torch.float32)
            if held is not None:
                state = part._get_main_param_and_optimizer_states(parameter)
                for row, kind in zip(stacked, KINDS, strict=True):
                    row[held] = state[kind].detach()
            dist.all_reduce(stacked, group=group)
            if turn % group.size() == group.rank():
                key = f"{entry.name} {entry.piece}/{entry.pieces}"
                pending[key] = stacked.view(len(KINDS), *parameter.shape).cpu()
                size += stacked.nbytes
            if size >= LARGEST_FILE:
                written.add(self._write(folder, files, pending))
                pending, size, files = {}, 0, files + 1
        if pending:
            written.add(self._write(folder, files, pending))

    def _write(self, folder: Path, number: int, tensors: dict[str, torch.Tensor]) -> Path:
        save_tensors(
            path := folder / f"rank-{self._ranks.rank:05}-{number:05}.safetensors", tensors
        )
        return path

    @torch.no_grad()
    def restore(self, folder: Path, steps: int) -> None:
        """The optimizer must have taken a step, so that its state exists."""
        with read_folder(folder) as stored:
            pieces: dict[str, dict[int, Callable[[], torch.Tensor]]] = {}
            for key, read in stored.items():
                name, _, place = key.partition(" ")
                pieces.setdefault(name, {})[int(place.partition("/")[0])] = read
            for entry, part, held in self._entries():
                values = _values(entry, pieces[_stored_name(entry.name, pieces)])
                entry.parameter.copy_(values[0])
                if held is not None:
                    state = part._get_main_param_and_optimizer_states(entry.parameter)
                    for kind, value in zip(KINDS, values, strict=True):
                        state[kind] = value.flatten()[held].to(state[kind].device)
                    part._set_main_param_and_optimizer_states(entry.parameter, state)
        for part in self._parts:
            set_adam_steps(part.optimizer, steps)
            # Transformer Engine's Adam counts steps for each group, not for each parameter.
            for group in part.optimizer.param_groups:
                if "step" in group:
                    group["step"] = group["step"] * 0 + steps


def _stored_name(name: str, stored: dict[str, Any]) -> str:
    """With tied weights, the last stage of a pipeline holds the embeddings under the head's name."""
    return name if name in stored else name.replace("output_layer.", "embedding.word_embeddings.")


def _values(entry: Trained, pieces: dict[int, Callable[[], torch.Tensor]]) -> list[torch.Tensor]:
    if len(pieces) == entry.pieces:
        return list(pieces[entry.piece]())
    stacks = [pieces[index]() for index in range(len(pieces))]
    return [entry.cut(entry.join([stack[row] for stack in stacks])) for row in range(len(KINDS))]
