import weakref
from functools import cache
from itertools import accumulate, combinations, pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from orchestrator import load_config
from orchestrator.planning.generation.memory import GenerationMemory, Load
from orchestrator.planning.generation.plan import (
    Limits,
    after_running_out,
    balanced_partition,
    plan_generation,
)
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.shape import shape_of
from tests.support.answering import random_prompts
from tests.support.plain import load_base
from trainers.generation.answering import batches_of
from trainers.generation.decoding import Decoder
from trainers.generation.decoding_rules import last_cut
from trainers.modeling.loading import skeleton


def config_of(folder, *overrides):
    return load_config({"model": {"path": folder}, "data": {"train": "absent.jsonl"}}, overrides)


@cache
def shape_in(folder):
    return shape_of(skeleton(folder, False), None)


@pytest.fixture
def plan_70b(shared_data):
    folder = shared_data / "model_configs/llama-70b"

    def plan(gib, length, *overrides, **options):
        config = config_of(folder, *overrides)
        return plan_generation(config, shape_in(folder), Hardware(gib), length, **options)

    plan.config = lambda *overrides: config_of(folder, *overrides)
    return plan


@pytest.mark.parametrize(
    ("gib", "overrides", "ranks", "copies"),
    [
        (64, ["model.quantize=nf4", "parallel={engine: fsdp, workers: 16}"], 1, 16),
        (64, ["parallel={engine: deepspeed, zero: 3, workers: 16}"], 3, 5),
        (80, ["parallel={engine: megatron, tp: 8}"], 2, 4),
        (80, ["parallel={engine: fsdp, workers: 8}", "blind_test.workers=2"], 2, 1),
        (141, ["parallel={engine: fsdp, workers: 8}"], 1, 8),
    ],
)
def test_a_copy_takes_as_few_ranks_as_fit(plan_70b, gib, overrides, ranks, copies):
    plan = plan_70b(gib, 2048, *overrides)
    assert (plan.fits, plan.ranks_per_copy, plan.copies) == (True, ranks, copies)
    assert sum(plan.stages) == 80


def test_long_prompts_go_fewer_at_once_unless_the_user_set_a_number(plan_70b):
    qlora = ("model.quantize=nf4", "parallel.workers=8")
    plan = plan_70b(64, 8192, *qlora)
    assert (plan.fits, plan.ranks_per_copy) == (True, 1) and 1 < plan.batch < 10
    job = SimpleNamespace(batch=plan.batch, larger_batches=plan.larger_batches, max_new_tokens=256)
    text = SimpleNamespace(num_hidden_layers=80)
    batches = batches_of([8192] * plan.batch + [500] * 64, job, 1, text)
    assert list(map(len, batches)) == [plan.batch, 32, 32]

    kept = plan_70b(64, 8192, *qlora, "blind_test.batch=32")
    assert (kept.fits, kept.batch, kept.larger_batches) == (True, 32, ())
    assert kept.ranks_per_copy > 1
    assert plan_70b(None, 8192, *qlora).fits is None


def test_offloaded_layers_are_the_last_resort_of_a_run_that_offloaded(plan_70b):
    offload = "parallel={engine: deepspeed, zero: 3, offload_parameters: cpu}"
    assert plan_70b(24, 2048).fits is False
    small, large = (plan_70b(gib, 2048, offload) for gib in (24, 160))
    assert (small.fits, small.offloaded, large.offloaded) == (True, True, False)
    assert small.engine(plan_70b.config(offload)).offload_parameters == "cpu"


@pytest.mark.parametrize("batch", ["auto", 4])
def test_after_running_out_each_plan_needs_less_until_nothing_is_left(plan_70b, batch):
    overrides = ("model.quantize=nf4", "parallel.workers=6", f"blind_test.batch={batch}")
    plans, limits = [], Limits()
    while limits:
        plans.append(plan_70b(64, 2048, *overrides, limits=limits))
        limits = after_running_out(plans[-1], limits, plan_70b.config(*overrides))
        assert len(plans) < 30
    for before, after in pairwise(plans):
        needs = [
            (-plan.ranks_per_copy, plan.peak_bytes, len(plan.larger_batches))
            for plan in (after, before)
        ]
        assert needs[0] < needs[1]
    assert (plans[0].ranks_per_copy, plans[-1].ranks_per_copy) == (1, 6)
    assert batch == "auto" or {plan.batch for plan in plans} == {4}


@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.data())
def test_no_other_cuts_give_a_lighter_fullest_rank(costs, data):
    count = data.draw(st.integers(1, len(costs)))

    def fullest(ends):
        return max(sum(costs[start:end]) for start, end in pairwise([0, *ends]))

    runs = balanced_partition(costs, count)
    assert len(runs) == count and min(runs) > 0 and sum(runs) == len(costs)
    others = combinations(range(1, len(costs)), count - 1)
    assert fullest(accumulate(runs)) == min(fullest([*cuts, len(costs)]) for cuts in others)


def test_layers_that_share_a_cache_are_not_cut_apart():
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 3
    assert last_cut(SimpleNamespace(layer_types=kinds, num_kv_shared_layers=3)) == 4
    assert last_cut(SimpleNamespace(layer_types=kinds)) == 8


class NewBytes(TorchDispatchMode):
    """Of the storages that operations make, while those live."""

    live = peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given, made = (
            {t.untyped_storage() for t in tree_leaves(value) if isinstance(t, torch.Tensor)}
            for value in ((args, kwargs), result)
        )
        for storage in made - given:
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3_moe", "qwen3_5_text", "deepseek_v4"])
def test_the_estimate_follows_the_tensors_that_decoding_makes(tiny_model, kind):
    folder, load = tiny_model(kind), Load(rows=8, prompt=256, new_tokens=2, prefill_tokens=512)
    shape = shape_in(folder)
    decoder = Decoder(load_base(folder), torch.float32, torch.device("cpu"), load.prefill_tokens)
    with NewBytes() as made:
        decoder.decode(random_prompts(*[256] * 7, 255), [0], load.new_tokens)
    memory = GenerationMemory(config_of(folder), shape, Hardware(on_gpu=False))
    [share] = memory.shares((len(shape.layers),), load, offloaded=False)
    assert share.cache + share.working == pytest.approx(made.peak, rel=0.25)
    assert share.weights == sum(p.nbytes for p in decoder.model.parameters())
