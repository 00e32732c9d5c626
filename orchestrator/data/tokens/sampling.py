"""New splits from a prepared one: rows held out for validation, and rows repeated by weight."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data import cache
from orchestrator.data.counts import WRITTEN, Counts
from orchestrator.data.tokens import metadata
from orchestrator.data.tokens.splits import Split
from orchestrator.data.tokens.writer import TokenWriter
from orchestrator.errors import InputError
from trainers.batching.order import shuffled

MOST_HELD_OUT, MOST_GROWTH, WATCHED_ROWS = 1000, 100, 16
# Holding out so many costs less than a prompt on both sides would.
FEW_ROWS = 100
# Epochs draw from streams 0, 1, 2 and so on.
HOLD_OUT_STREAM, MIX_STREAM = 2**32 - 1, 2**32 - 2


def hold_out(
    whole: Split,
    fraction: float,
    seed: int,
    group_by: str | None,
    *,
    by_prompt: bool = True,
    name: str = "validation",
) -> tuple[Split, Split]:
    """Training rows, and those for the split `name`. Bad, dropped and truncated rows stay in training's counts."""
    rows = whole.counts.kept
    if rows < 2:
        raise InputError(
            f"data.train: one row is too few to hold any out. Add rows, or give data.{name}."
        )
    wanted = min(max(1, round(rows * fraction)), MOST_HELD_OUT, rows - 1)
    groups = metadata.read_columns(whole.metadata, "group")[0] if group_by else np.arange(rows)
    if (groups == groups[0]).all():
        raise InputError(
            f"data.group_by: all rows have the same {group_by}, so none can be held out. "
            f"Name another field, or give data.{name}."
        )
    if by_prompt:
        held = held_prompts(groups, *metadata.read_lists(whole.metadata, "openings"), wanted, seed)
    else:
        held = held_groups(groups, wanted, seed)
    if held.all():
        shared = f"prompts are shared across all values of {group_by}"
        cause = shared if group_by else "all rows have the same prompt"
        raise InputError(
            f"data.train: {cause}, so no row can be held out unseen. Give data.{name}."
        )
    count = int(held.sum())
    remaining = replace(whole.counts, rows=whole.counts.rows - count)
    choice = wanted, seed, by_prompt, cache.METADATA_VERSION
    train = _selected(whole, ~held, remaining, "train", *choice)
    validation = _selected(
        whole, held, Counts(rows=count, paired=whole.counts.paired), "validation", *choice
    )
    return train, replace(validation, name=name, held_out=True)


def held_prompts(
    groups: np.ndarray, openings: np.ndarray, lengths: np.ndarray, wanted: int, seed: int
) -> np.ndarray:
    """Whole groups, joined where their rows begin alike. `openings` has `lengths` for each row.

    Where nearly all begin alike, as with a greeting, what comes next tells them apart.
    """
    starts, tries = np.cumsum(lengths) - lengths, []
    most = max(2 * wanted, min(len(groups) // 2, FEW_ROWS))
    for depth in range(lengths.max()):
        # A row that has ended by now is joined to those that go on from it.
        ended = openings[(starts + lengths - 1)[lengths <= depth]]
        keys = openings[starts + np.minimum(depth, lengths - 1)]
        for earlier in reversed(range(depth)):
            start = openings[starts + np.minimum(earlier, lengths - 1)]
            keys = np.where(np.isin(start, ended), start, keys)
        tries.append(held := held_groups(_joined(groups, keys), wanted, seed))
        if wanted / 2 <= held.sum() <= most and not held.all():
            return held
    return min(tries, key=lambda held: (held.all(), abs(np.log(held.sum() / wanted))))


def _joined(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each row, a number that it shares with all rows that it reaches through groups and keys."""
    from scipy.sparse import coo_array, csgraph

    own, shared = (np.unique(values, return_inverse=True)[1] for values in (groups, keys))
    links = coo_array((np.ones(len(own)), (own, len(own) + shared)), (2 * len(own),) * 2)
    return csgraph.connected_components(links, directed=False)[1][own]


def held_groups(groups: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    """Whole groups, in seeded order, while they bring the count nearer; or else the smallest."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    chosen: list[int] = []
    for group in shuffled(len(sizes), seed, HOLD_OUT_STREAM):
        if sizes[group] < 2 * wanted and len(chosen) + 1 < len(sizes):
            chosen.append(group)
            if (wanted := wanted - int(sizes[group])) <= 0:
                break
    return np.isin(members, chosen or [sizes.argmin()])


def some_of(train: Split, seed: int) -> Split:
    """Stands in for the validation rows of a run that has none. They stay in `train`."""
    chosen = shuffled(train.counts.kept, seed, HOLD_OUT_STREAM) < WATCHED_ROWS
    counts = Counts(rows=int(chosen.sum()), paired=train.counts.paired)
    return replace(_selected(train, chosen, counts, "some", WATCHED_ROWS, seed), name="validation")


def mixed(
    train: Split, weights: list[float], seed: int, mix: str | int = "up"
) -> tuple[Split, list[tuple[int, int]]]:
    """With each source's rows, before and after. It follows the hold-out, so no copy is validated on."""
    [files] = metadata.read_columns(train.metadata, "file")
    sources = np.array([file.source for file in train.files])[files]
    sizes = np.bincount(sources, minlength=len(weights))
    if not sizes.all():
        empty = next(file for file in train.files if not sizes[file.source])
        raise InputError(f"data.train: {empty.path} has a weight, but no row to train on.")
    shares = np.array(weights) / max(weights)
    if isinstance(mix, int):
        targets = mix * shares / shares.sum()
    else:
        targets = (max if mix == "up" else min)(sizes / shares) * shares
    if not targets.sum() <= MOST_GROWTH * len(sources):
        raise InputError(
            f"data.train: these weights would make {targets.sum():,.0f} rows of {len(sources):,}. "
            "Bring them nearer to the sets' sizes, or set data.mix to `down` or to a number of rows."
        )
    copies = np.empty(len(sources), dtype=np.int64)
    for source, (size, target) in enumerate(zip(sizes.tolist(), targets, strict=True)):
        each, extra = divmod(max(1, round(target)), size)
        copies[sources == source] = each + (shuffled(size, seed, MIX_STREAM) < extra)

    counts, growth = train.counts, int(copies.sum()) / len(copies)
    grown = replace(
        counts,
        json_answers=round(counts.json_answers * growth),
        answer_fields={name: round(n * growth) for name, n in counts.answer_fields.items()},
    )
    split = _selected(train, copies, grown, "mixed", weights, seed, *[mix] * (mix != "up"))
    return split, list(
        zip(sizes.tolist(), np.bincount(sources, copies).astype(int).tolist(), strict=True)
    )


def _selected(whole: Split, copies: np.ndarray, counts: Counts, *identity: Any) -> Split:
    """Each row of `whole`, as many times as `copies` says."""
    counts = replace(counts, **dict.fromkeys(WRITTEN, 0))  # type: ignore[arg-type]

    def build(folder: Path) -> Counts:
        first, batches = 0, map(metadata.batches_of, (whole.tokens, whole.metadata))
        with closing(TokenWriter(folder, counts)) as writer:
            for tokens, about in zip(*batches, strict=True):
                own = copies[first : first + len(about)].astype(np.int64)
                rows = tokens["row"].to_numpy() - first
                for copy in range(own.max()):
                    chosen = own > copy
                    numbers = (np.cumsum(chosen) - 1)[rows[chosen[rows]]]
                    writer.add(
                        _with(tokens.filter(chosen[rows]), "row", numbers),
                        _with(about.filter(chosen), "repeat", np.full(chosen.sum(), copy > 0)),
                    )
                first += len(about)
        return counts

    key = cache.key_of(whole.key, *identity)
    return Split(whole.name, whole.files, key, *cache.cached(key, build))


def _with(batch: Any, name: str, values: np.ndarray) -> Any:
    return batch.set_column(batch.schema.get_field_index(name), name, pa.array(values))
