"""The policies on made-up curves, and on the recorded grids of real tasks."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.regret.replay import default_search, grids, halving, replay
from orchestrator.tuning.default_search import RATES, DefaultSearch
from orchestrator.tuning.policy import Entry, Halving, catching_up
from orchestrator.tuning.racing import Score
from orchestrator.tuning.space import FIRST_RATES

RUNGS, GRIDS = 2, grids()
FIRST = {"train.lr": FIRST_RATES, "lora.rank": [32]}


def settle(policy, entries, loss_of):
    """Obeys the policy to its end. A loss of None is a divergence. Also gives the orders obeyed."""
    entries, obeyed = list(entries), []
    while (decision := policy.decide(entries)).orders or decision.new:
        for params in decision.new:
            entries.append(Entry(len(entries) + 1, params))
        for number, order in list(decision.orders.items())[:1]:
            entry, loss = entries[number - 1], loss_of(entries[number - 1].params, order.rung)
            assert order.rung == len(entry.scores)
            scores = [
                *(replace(s, passed=True) for s in entry.scores),
                Score(loss, np.empty(0), True),
            ]
            ended, broken = order.rung == RUNGS and loss is not None, loss is None
            entries[number - 1] = replace(entry, scores=scores, ended=ended, broken=broken)
            obeyed.append((number, order.rung))
    assert all(e.ended or e.broken or e.number in decision.pruned for e in entries)
    return entries, obeyed


def field(losses, first=1):
    return [Entry(number, {"loss": loss}) for number, loss in enumerate(losses, first)]


def own_loss(params, _rung):
    return params["loss"]


@given(st.lists(st.floats(0, 9), min_size=1, max_size=30, unique=True), st.integers(0, 30))
def test_an_extended_sweep_repeats_nothing_and_ends_as_the_whole_would_have(losses, cut):
    policy = Halving(RUNGS, [7], 3)
    whole, _ = settle(policy, field(losses), own_loss)
    begun, before = settle(policy, field(losses[:cut]), own_loss)
    extended, after = settle(policy, begun + field(losses[cut:], len(begun) + 1), own_loss)
    assert not set(before) & set(after)
    assert all(
        len(ours.scores) >= len(one.scores) for ours, one in zip(extended, whole, strict=True)
    )
    assert extended[losses.index(min(losses))].ended


def test_a_pruned_trial_comes_back_when_worse_ones_join():
    policy = Halving(RUNGS, [7], 3)
    begun, _ = settle(policy, field([1, 2, 3]), own_loss)
    extended, _ = settle(policy, begun + field([4, 5, 6], 4), own_loss)
    assert [len(entry.scores) for entry in begun] == [3, 1, 1]
    assert [len(entry.scores) for entry in extended] == [3, 2, 1, 1, 1, 1]


def test_the_place_of_a_survivor_that_diverges_goes_to_the_next():
    entries, _ = settle(
        Halving(RUNGS, [7], 3),
        field([1, 2, 3]),
        lambda p, rung: None if p["loss"] == rung == 1 else p["loss"],
    )
    assert [(entry.broken, entry.ended) for entry in entries] == [
        (True, False),
        (False, True),
        (False, False),
    ]


def test_asha_lets_a_trial_go_on_before_the_others_have_arrived():
    entries = field([2, 1, 3])
    entries[0] = replace(entries[0], scores=[Score(2, np.empty(0), True)])
    orders = [Halving(RUNGS, [7], 3, waits).decide(entries).orders for waits in (True, False)]
    assert [{n: order.rung for n, order in own.items()} for own in orders] == [
        {2: 0, 3: 0},
        {1: 1, 2: 0, 3: 0},
    ]


def bowl(best_rate, needed_rank, diverges_from=math.inf):
    def loss(params, rung):
        rate, rank = params["train.lr"], params.get("lora.rank", needed_rank)
        lacking = max(0, math.log(needed_rank / rank))
        return (
            None if rate >= diverges_from else 3 - rung + math.log(rate / best_rate) ** 2 + lacking
        )

    return loss


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("rank", [8, 32, 128])
def test_the_default_search_widens_to_the_best_point_wherever_it_lies(rate, rank):
    entries, _ = settle(DefaultSearch(RUNGS, [7], FIRST), [], bowl(rate, rank))
    assert {"train.lr": rate, "lora.rank": rank} in [e.params for e in entries if e.ended]


def test_the_default_search_goes_below_rates_that_all_diverge_and_has_no_rank_without_lora():
    entries, _ = settle(
        DefaultSearch(RUNGS, [7], {"train.lr": FIRST_RATES}), [], bowl(1e-5, 8, 3e-5)
    )
    assert [entry.params for entry in entries if entry.ended] == [{"train.lr": 1e-5}]


def test_a_rate_that_blows_up_is_neither_a_late_neighbour_nor_catching_up():
    """A slow starter leads at the second rung, and the rate above it is tried only then."""
    curves = {1e-3: (1.6, 1.5, 1.4), 3e-3: (1.7, 1.4, 1.3), 1e-2: (4.0, 2.3, 2.2)}

    def loss(params, rung):
        return curves.get(params["train.lr"], (1.8, 1.8, 1.8))[rung]

    found, _ = settle(DefaultSearch(RUNGS, [7], {"train.lr": FIRST_RATES}), [], loss)
    reached = {entry.params["train.lr"]: len(entry.scores) for entry in found}
    assert (reached[3e-3], reached[1e-2]) == (3, 1)
    everyone = [Entry(n, {"train.lr": rate}) for n, rate in enumerate(curves, 1)]
    found, _ = settle(Halving(RUNGS, [7], 1), everyone, loss)
    assert catching_up(found[1], [found[2]], 1) == []


@pytest.mark.parametrize("most", [1, 3, 5])
def test_sweep_trials_limits_the_default_search(most):
    entries, _ = settle(DefaultSearch(RUNGS, [7], FIRST, most_trials=most), [], bowl(1e-1, 8))
    assert len(entries) == most and any(entry.ended for entry in entries)


@pytest.mark.parametrize("task", GRIDS)
@pytest.mark.parametrize(("policy", "share"), [(default_search, 0.25), (halving, 0.35)])
def test_on_real_curves_the_winner_matches_the_grids_in_a_share_of_its_steps(task, policy, share):
    found = replay(GRIDS[task], *policy(GRIDS[task]))
    assert (found.regret <= 0.01 or found.tied) and found.share <= share


def test_without_pruning_the_default_search_finishes_what_it_had_pruned():
    begun, _ = settle(DefaultSearch(RUNGS, [7], FIRST), [], bowl(1e-2, 32))
    entries, _ = settle(DefaultSearch(RUNGS, [7], FIRST, prunes=False), begun, bowl(1e-2, 32))
    assert not all(entry.ended for entry in begun) and all(entry.ended for entry in entries)


def test_a_small_rank_that_lags_while_the_loss_falls_steeply_is_not_stopped():
    def loss(params, rung):
        lag = 0.06 * (rung == 0 and params["lora.rank"] < 32)
        return (2, 0.6, 0.5)[rung] + lag + math.log(params["train.lr"] / 1e-3) ** 2

    entries, _ = settle(DefaultSearch(RUNGS, [7], FIRST), [], loss)
    assert (entries[-1].params["lora.rank"], entries[-1].ended) == (2, True)
