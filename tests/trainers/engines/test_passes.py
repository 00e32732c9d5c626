"""Where every pass gathers the model: how many passes a step takes, and when a layer is fetched."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import SPECS, Collectives, loaded, random_batch, summed_loss, training
from tests.support.gloo import GlooPool, run_on
from tests.support.tiny import chat, write_jsonl
from trainers.batching.load_balancing import (
    Costs,
    Group,
    balance,
    fewest_packed_batches,
    fewest_padded_batches,
    packed_batches,
)
from trainers.batching.prefixes import PrefixTree
from trainers.job import LoraSpec, MicroBatchLimit

LIMITS = st.builds(MicroBatchLimit, st.none() | st.integers(1, 4), st.none() | st.integers(1, 90))
LENGTHS = st.lists(st.integers(1, 40), max_size=7)


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [[items[0]], *rest]
        for place, group in enumerate(rest):
            yield [*rest[:place], [items[0], *group], *rest[place + 1 :]]


def balanced(tree, long_from, ranks):
    """Each rank's groups, where every row is one sequence."""
    rows = [[index] for index in range(len(tree.paths))]
    return [
        [Group.of(tree, [i], long_from=long_from) for i in share]
        for share in balance(rows, tree, [0] * len(rows), ranks, Costs())
    ]


def allowed(batch, size, long, limit):
    within = len(batch) <= (limit.sequences or 99) and size <= (limit.tokens or size)
    return len(batch) == 1 or (within and len({index in long for index in batch}) == 1)


@given(LENGTHS, st.integers(1, 3), LIMITS, st.integers(20, 40))
def test_no_split_of_padded_rows_has_fewer_passes_or_a_smaller_largest_batch(
    lengths, ranks, limit, long_from
):
    long = {index for index, length in enumerate(lengths) if length > long_from}

    def slots(batch):
        return len(batch) * max(lengths[index] for index in batch)

    def rating(batches):
        return math.ceil(len(batches) / ranks), max(map(slots, batches), default=0)

    shares = fewest_padded_batches(balanced(PrefixTree.unshared(lengths), long_from, ranks), limit)
    batches = [batch for share in shares for batch in share]
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(allowed(batch, slots(batch), long, limit) for batch in batches)
    best = min(
        rating(split)
        for split in partitions(list(range(len(lengths))))
        if all(allowed(batch, slots(batch), long, limit) for batch in split)
    )
    assert (max(map(len, shares)), rating(batches)[1]) == best


def packed_and_fewest(tree, long_from, ranks, limit):
    shares = balanced(tree, long_from, ranks)
    own = [packed_batches(share, limit) for share in shares]
    return own, fewest_packed_batches(shares, limit)


@given(LENGTHS, st.integers(1, 3), LIMITS, st.integers(20, 40), st.booleans())
def test_packed_rows_are_balanced_anew_only_to_save_a_pass(
    lengths, ranks, limit, long_from, shared
):
    long = {index for index, length in enumerate(lengths) if length > long_from}
    rows = [
        np.r_[: min(length, 9), np.full(max(length - 9, 0), i)] for i, length in enumerate(lengths)
    ]
    tree = PrefixTree.of(rows) if shared else PrefixTree.unshared(lengths)
    before, shares = packed_and_fewest(tree, long_from, ranks, limit)
    batches = [batch for share in shares for batch in share]
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        tokens = sum(len(tree.runs[run]) for run in {r for i in batch for r in tree.paths[i]})
        assert allowed(batch, tokens, long, limit)
    assert shares == before or max(map(len, shares)) < max(map(len, before))


@pytest.mark.parametrize(
    ("lengths", "ranks", "limit"),
    [
        ([90, 9, 9, 9], 2, MicroBatchLimit(sequences=1)),
        ([60, 60, 40, 40], 1, MicroBatchLimit(tokens=100)),
    ],
)
def test_packed_rows_that_fit_two_passes_take_two(lengths, ranks, limit):
    before, after = packed_and_fewest(PrefixTree.unshared(lengths), None, ranks, limit)
    assert [max(map(len, shares)) for shares in (before, after)] == [3, 2]


def passes_of_a_run(job, worker, _ranks):
    def note(module, *_):
        if type(module).__name__.endswith("RotaryEmbedding") and module.training:
            passes.append(module)

    passes, events = [], []
    with torch.nn.modules.module.register_module_forward_hook(note):
        return worker.run(job, events.append), events, len(passes)


@pytest.mark.parametrize(("engine", "passes"), [("fsdp", 1), ("zero3", 1), ("ddp", 3)])
def test_a_padded_step_that_fits_one_pass_gathers_the_model_once(
    make_config, train_on_gloo, monkeypatch, tmp_path, engine, passes
):
    def count(_pool, job, report, *_, **__):
        job = replace(job, engine=SPECS[engine], until_step=1)
        outcome, events, found = run_on(2, partial(passes_of_a_run, job))
        counts.append(found)
        for event in events:
            report(event)
        return outcome

    counts = []
    monkeypatch.setattr(GlooPool, "run", count)
    rows = [chat("disk", "full " * words) for words in (1, 2, 30, 31, 90, 91)]
    overrides = [f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "parallel.workers=2"]
    steps = ["train.global_batch=6", "train.micro_batch=3"]
    train_on_gloo(make_config(*overrides, *steps, kind="qwen3_next"), pause_at=1)
    assert counts == [passes]


def fetched_ahead(folder, lora, recompute, _worker, ranks):
    """As each layer starts to compute, forwards and then backwards: the share of each that is here."""
    from trainers.engines.deepspeed_config import Sizes, deepspeed_config

    engine = loaded(folder, SPECS["zero3"], torch.float32, ranks, full=lora is None)
    layers, shares = engine.model.model.layers, []

    def as_on_a_gpu(sizes: Sizes, norm):
        return deepspeed_config(engine.spec, engine.dtype, torch.device("cuda"), sizes, norm)

    def share(layer):
        large = [p for p in layer.parameters() if not p.ds_persist]
        here = sum(p.ds_numel for p in large if p.ds_status.name != "NOT_AVAILABLE")
        return here / sum(p.ds_numel for p in large)

    def note(*_):
        shares.append([share(layer) for layer in layers])

    def in_forward(_module, _inputs, output):
        if len(shares) < len(layers):
            note()
            output.register_hook(note)

    engine.config = as_on_a_gpu
    for layer in layers:
        layer.mlp.register_forward_hook(in_forward)
    if recompute:
        engine.model.gradient_checkpointing_enable(
            {"use_reentrant": False, "determinism_check": "none"}
        )
        engine.model.disable_input_require_grads()
    gathered = []
    with training(engine, lora) as (optimizer, _):
        for step in range(4):  # DeepSpeed first records the order of the modules.
            shares.clear()
            with Collectives() as collectives:
                optimizer.accumulate(random_batch(step, 9, ranks.device), summed_loss, last=True)
            optimizer.step(1e-3)
            gathered.append(sum(size for name, _, size in collectives.seen if "gather" in name))
    return shares, gathered


@pytest.mark.parametrize(
    ("lora", "recompute"), [(None, False), (LoraSpec(16, 8, ("q_proj", "up_proj")), True)]
)
def test_zero3_fetches_the_next_layer_and_no_more(tiny_model, lora, recompute):
    folder = tiny_model("llama", num_hidden_layers=6, intermediate_size=512)
    shares, gathered = run_on(2, partial(fetched_ahead, folder, lora, recompute))
    order = [*range(6), *reversed(range(6))]
    for turn, following in enumerate(order[1:]):
        assert shares[turn][following] > 0.97
        assert sum(shares[turn]) <= 2
    assert gathered[-1] <= gathered[0]
