"""Shared prefixes: finding them, balancing them, and computing them once with exact gradients."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support import plain
from tests.support.runs import assert_same_curves
from tests.support.tiny import uneven_rows, write_jsonl
from trainers.batching.batches import Batch
from trainers.batching.load_balancing import (
    MOST_PADDING,
    Costs,
    Group,
    balance,
    packed_batches,
    padded_batches,
)
from trainers.batching.prefixes import LEAST_SHARED, PrefixTree, common_length
from trainers.batching.tokens import TokenSequence
from trainers.job import LoraSpec, MicroBatchLimit
from trainers.modeling.adapter import Adapter
from trainers.modeling.forward import StepMode, scoring

CPU = torch.device("cpu")
LINEAR = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
LIMITS = st.builds(MicroBatchLimit, st.none() | st.integers(1, 5), st.none() | st.integers(2, 200))


@st.composite
def forests(draw):
    """Each row copies the start of an earlier one: none of it, some, or all, and perhaps ends there."""
    chance, rows = np.random.RandomState(draw(st.integers(0, 999))), [np.zeros(0, np.int32)]
    for _ in range(draw(st.integers(1, 9))):
        earlier = rows[-draw(st.integers(1, len(rows)))]
        kept = earlier[: len(earlier) - draw(st.integers(0, len(earlier)))]
        added = max(2 - len(kept), draw(st.sampled_from([20, 9, 0, 1, 35])))
        rows.append(np.append(kept, chance.randint(3, 300, added)).astype(np.int32))
    return rows[1:]


@given(forests())
def test_the_runs_spell_each_row_and_hold_long_prefixes_once(rows):
    tree = PrefixTree.of(rows)
    for row, path in zip(rows, tree.paths, strict=True):
        runs = [tree.runs[index] for index in path]
        assert np.array_equal(
            np.concatenate([rows[r.sequence][r.start : r.end] for r in runs]), row
        )
        assert [run.ancestors for run in runs] == [path[:depth] for depth in range(len(path))]
        for other, other_path in zip(rows, tree.paths, strict=True):
            together = sum(len(tree.runs[index]) for index in set(path) & set(other_path))
            assert 0 <= common_length(row, other) - together < LEAST_SHARED


@given(forests(), st.integers(1, 5), LIMITS, st.booleans())
def test_balancing_gives_each_row_once_evenly_and_within_the_limits(rows, ranks, limit, shared):
    lengths, costs = [len(row) for row in rows], Costs(0.01, 0.5)
    tree = PrefixTree.of(rows) if shared else PrefixTree.unshared(lengths)
    labelled = [length // 2 for length in lengths]

    def cost(share):
        runs = {run for index in share for run in tree.paths[index]}
        return (
            sum(costs.of_run(tree.runs[run]) for run in runs) + sum(labelled[i] for i in share) / 2
        )

    shares = balance([[i] for i in range(len(rows))], tree, labelled, ranks, costs)
    assert sorted(index for share in shares for index in share) == list(range(len(rows)))
    loads = [cost(share) for share in shares]
    assert max(loads) - min(loads) <= max(cost([index]) for index in range(len(rows))) + 1e-9
    for share in shares:
        groups = [Group.of(tree, [index]) for index in share]
        packed, padded = packed_batches(groups, limit), padded_batches(groups, limit)
        for batches in (packed, padded):
            assert sorted(index for batch in batches for index in batch) == sorted(share)
            assert all(len(batch) <= (limit.sequences or 99) for batch in batches)
        for batch in packed:
            tokens = sum(len(tree.runs[run]) for run in {r for i in batch for r in tree.paths[i]})
            assert len(batch) == 1 or tokens <= (limit.tokens or tokens)
        for sizes in ([lengths[index] for index in batch] for batch in padded):
            slots = max(sizes) * len(sizes)
            assert len(sizes) == 1 or slots <= (limit.tokens or slots)
            assert sum(sizes) >= (1 - MOST_PADDING) * slots


@cache
def twins(folder):
    """Ours and stock PEFT's, with the same adapter, whose B is not zero."""
    ours = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(
        False
    )
    theirs = get_peft_model(
        copy.deepcopy(ours), LoraConfig(r=4, lora_alpha=8, target_modules=LINEAR)
    )
    adapter = Adapter(ours, LoraSpec(4, 8, LINEAR), 0, CPU, lambda parameter: parameter)
    pairs = list(
        zip(
            adapter.parameters.values(),
            [p for p in theirs.parameters() if p.requires_grad],
            strict=True,
        )
    )
    for own, other in pairs:
        other.data.copy_(own.data.normal_(std=0.1))
    return ours, theirs, pairs


# Full attention; a window of 20; and a window with sinks, in a mixture of experts.
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
@settings(max_examples=30)
@given(rows=forests(), seed=st.integers(0, 999))
def test_gradients_over_any_prefix_tree_equal_the_plain_loops(tiny_model, kind, rows, seed):
    ours, theirs, pairs = twins(tiny_model(kind))
    chance = np.random.RandomState(seed)  # Rows may label different tokens of what they share.
    sequences = [
        TokenSequence(row, np.r_[False, chance.rand(len(row) - 2) < 0.5, True]) for row in rows
    ]
    ids = [torch.tensor(row, dtype=torch.long) for row in rows]
    labels = [
        row.where(torch.tensor(s.labelled), -100) for row, s in zip(ids, sequences, strict=True)
    ]
    expected = plain.mean_loss(theirs, list(zip(ids, labels, strict=True)))
    batch = Batch(sequences, CPU, packed=True, shared=True)
    own, other = zip(*pairs, strict=True)
    with scoring(ours, StepMode(True, True, True), torch.float32):
        loss = -ours(batch).log_probs.mean()
        found = (loss, *torch.autograd.grad(loss, own))
    torch.testing.assert_close(
        found, (expected, *torch.autograd.grad(expected, other)), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(
    "parallel",
    ["workers: 1", "engine: deepspeed, zero: 3, workers: 2", "engine: fsdp, workers: 2"],
)
def test_a_shared_system_prompt_and_history_leave_the_curve_unchanged(
    make_config, train_on_gloo, tmp_path, parallel
):
    if "deepspeed" in parallel:
        pytest.importorskip("deepspeed")
    system = {"role": "system", "content": "the disk is full and the node is lost " * 4}
    rows = [
        {"messages": [system, *row["messages"][:turns]]}
        for row in uneven_rows(9, 3)
        for turns in range(2, len(row["messages"]) + 1, 2)
    ]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    config = make_config(
        f"data={{train: {file}, validation: {file}}}",
        f"parallel={{{parallel}}}",
        "train.recompute=true",
    )
    run = train_on_gloo(config)
    assert_same_curves(run.curves, plain.train(config, {"target_modules": "all-linear"}))
    assert sum(run.curve("computed_tokens")) < 0.85 * sum(run.curve("tokens"))
