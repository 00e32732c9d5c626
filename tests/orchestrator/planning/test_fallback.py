"""The choices that follow a lack of memory."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import load_config
from orchestrator.models.model import open_model
from orchestrator.planning.advice.fallback import Choice, Shortfall, next_choice, starting_choice
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.plan import make_plan
from orchestrator.planning.shape import shape_of


@pytest.fixture(scope="module")
def plan_of(tiny_model):
    job = {"model": {"path": tiny_model()}, "data": {"train": "absent.jsonl"}}
    shape = shape_of(open_model(load_config(job)).skeleton, None)

    def plan(parallel=None, **train):
        config = load_config({**job, "train": train, "parallel": parallel or {}})
        return make_plan(config, shape, Hardware(24), 100)

    return plan


def tried(plan, doings):
    shortfalls = []
    for doing in doings:
        if (choice := next_choice(plan, shortfalls)) is None:
            return shortfalls
        shortfalls.append(Shortfall.met(choice, plan, doing))
    raise AssertionError("the choices did not run out")


def summary(shortfalls):
    return [(s.micro_batch, s.filled, s.recompute) for s in shortfalls]


def test_the_micro_batch_is_halved_before_anything_is_recomputed(plan_of):
    halves = [(8, True, False), (4, True, False), (2, True, False), (1, True, False)]
    plan = plan_of(global_batch=8)
    assert summary(tried(plan, ["training"] * 9)) == [*halves, (1, True, True), (1, False, True)]
    assert summary(tried(plan, ["validating"] * 9)) == [*halves, (1, False, False)]


@given(
    st.integers(1, 64),
    st.none() | st.integers(1, 8),
    st.none() | st.booleans(),
    st.lists(st.sampled_from(["training", "validating"]), min_size=12, max_size=12),
)
def test_what_the_user_set_stands_and_no_choice_comes_twice(
    plan_of, batch, rows, recompute, doings
):
    plan = plan_of(global_batch=batch, micro_batch=rows, recompute=recompute)
    shortfalls = tried(plan, doings)
    assert shortfalls[0].limit(plan) == plan.work.micro_batch
    assert len(set(summary(shortfalls))) == len(shortfalls)
    for choice in [*shortfalls, starting_choice(plan, shortfalls)]:
        assert rows is None or choice.limit(plan) == plan.work.micro_batch
        assert recompute in (None, choice.recompute)


def test_megatrons_own_recompute_setting_stands(plan_of):
    parallel = {"engine": "megatron", "megatron": {"recompute_granularity": "selective"}}
    assert len(tried(plan_of(parallel, micro_batch=1), ["training"] * 3)) == 1


def test_a_failed_choice_is_tried_again_only_on_larger_cards(plan_of):
    plan = plan_of(global_batch=8)
    failed = [Shortfall.met(Choice.of(plan), plan, "training")]
    cards = [replace(plan, hardware=Hardware(gib)) for gib in (16, 24, 25, 48)]
    assert [starting_choice(card, failed).micro_batch for card in cards] == [4, 4, 4, 8]
