import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_rel

from orchestrator.tuning.racing import Score, can_be_told_apart, race, sample_sizes


def raced(losses, places):
    """The verdict, and how many rows each trial had to score for it."""
    total = losses.shape[1]
    sizes = sample_sizes(total)
    scored = dict.fromkeys(range(len(losses)), sizes[0])
    while True:
        scores = {
            n: Score(losses[n, :k].mean(), losses[n, :k], k == total) for n, k in scored.items()
        }
        if not (verdict := race(scores, places, sizes)).lacking:
            return verdict.kept, list(scored.values())
        assert all(rows > scored[number] for number, rows in verdict.lacking.items())
        scored |= verdict.lacking


def trials(means, rows, seed=0):
    """Rows differ far more than trials do, as real ones do."""
    chance = np.random.RandomState(seed)
    noise = chance.normal(0, 0.1, (len(means), rows))
    return chance.gamma(2, 5, rows) + np.array(means)[:, None] + noise


def test_only_the_trials_near_the_cut_score_more_than_a_few_rows():
    losses = trials([0, 1, 1.001, 2, 3], 1000)
    kept, scored = raced(losses, 2)
    assert kept == losses.mean(1).argsort()[:2].tolist()
    assert [scored[n] for n in (0, 3, 4)] == [24] * 3 and scored[1] == scored[2] == 1000


@given(st.lists(st.floats(0, 0.3), min_size=1, max_size=9), st.integers(1, 500), st.integers(1, 9))
def test_a_race_fills_its_places_with_trials_as_good_as_all_rows_would_choose(means, rows, places):
    losses = trials(means, rows, seed=rows)
    kept, _ = raced(losses, places)
    assert len(set(kept)) == len(kept) == min(places, len(means))
    assert losses.mean(1)[kept].max() <= np.sort(losses.mean(1))[len(kept) - 1] + 0.03


def test_once_all_rows_are_scored_they_decide_and_not_the_first_sample():
    losses = trials([0, 0, 1], 48)
    losses[1] = losses[0] + np.resize([0.2, -0.2], 48) + np.repeat([-0.01, 0.05], 24)
    assert raced(losses, 1) == ([0], [48, 48, 24])


def test_a_trial_that_has_gone_on_is_asked_for_no_more_rows_and_those_in_doubt_go_on():
    rows = trials([0, 0.001, 1], 24)
    scores = {
        n: Score(own.mean(), own, complete=False, passed=n == 0) for n, own in enumerate(rows)
    }
    verdict = race(scores, 1, sample_sizes(1000))
    assert (verdict.kept, verdict.lacking) == (rows.mean(1).argsort()[:2].tolist(), {})


@pytest.mark.parametrize("gap", np.linspace(0, 0.12, 7))
def test_ties_are_those_of_scipys_paired_t_test(gap):
    one, other = trials([0, gap], 30)
    assert can_be_told_apart(one, other) == (ttest_rel(one, other).pvalue < 0.05)
