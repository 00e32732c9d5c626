"""Finds, for each stored tensor, the piece of training's changes that belongs in it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import EllipsisType

import torch

from trainers.events import WorkerError
from trainers.merging.changes import Change
from trainers.modeling.stored_names import Destination, ExpertPart, StoredNames

Where = int | EllipsisType | torch.Tensor
Pieces = Iterator[tuple[Where, torch.Tensor, bool]]
"""Each an index into the stored tensor, values, and whether they replace it or are added."""
Patch = Callable[[], Pieces]


def place_changes(
    changes: Mapping[str, Change],
    destinations: Mapping[str, Destination],
    shapes: Mapping[str, torch.Size],
    names: StoredNames,
) -> dict[str, Patch]:
    """By stored name. Refuses unless each element of each change has exactly one place."""
    patches: dict[str, Patch] = {}
    covered: Counter[str] = Counter()
    for name, destination in destinations.items():
        shape, part = shapes[name], destination.expert_part
        change = changes.get(destination.key) if part or not destination.converted else None
        if change and shape == _stored_shape(change, part):
            patches[name] = partial(_expert_rows, change, part) if part else partial(_same, change)
            covered[destination.key] += shape.numel()
    for group, made in names.rearranged(destinations, shapes):
        touched = {
            k: changes[k] for k in made if k in changes and changes[k].shape == made[k].shape
        }
        covered.update({key: change.shape.numel() for key, change in touched.items()})
        if touched:
            patches |= {name: partial(_traced, touched, group, name, names) for name in group}
    if lost := sorted(
        key for key, change in changes.items() if covered[key] != change.shape.numel()
    ):
        raise WorkerError(
            f"{len(lost)} trained weights, such as {lost[0]}, have no place in the base's files, "
            "so nothing was merged. The run's own result still loads in transformers."
        )
    return patches


def _stored_shape(change: Change, part: ExpertPart | None) -> tuple[int, ...]:
    return change.shape if part is None else (change.shape[1] // part.parts, *change.shape[2:])


def _same(change: Change) -> Pieces:
    if len(change.shape) == 3:  # Fused experts can be many GB: one at a time.
        for expert in range(change.shape[0]):
            yield expert, change.read(expert), change.replaces
    else:
        yield ..., change.read(None), change.replaces


def _expert_rows(change: Change, part: ExpertPart) -> Pieces:
    yield ..., change.read(part.expert).chunk(part.parts)[part.part], change.replaces


def _traced(
    changes: Mapping[str, Change], group: Mapping[str, torch.Size], name: str, names: StoredNames
) -> Pieces:
    """Loading only moves elements about, so numbering them shows where each of them goes."""
    count = group[name].numel()
    numbered = {other: torch.full(shape, -1) for other, shape in group.items() if other != name}
    origins = names.convert({**numbered, name: torch.arange(count).view(group[name])})
    for key, change in changes.items():
        ours = origins[key] >= 0
        numbers, order = origins[key][ours].sort()
        where = torch.zeros(count, dtype=torch.bool).index_fill_(0, numbers, True)
        yield where.view(group[name]), change.read(None)[ours][order], change.replaces
