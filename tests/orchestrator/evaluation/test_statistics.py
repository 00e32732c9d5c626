import tracemalloc

import numpy as np
import pytest

from orchestrator.evaluation.statistics import macro_f1, paired_gain


def test_an_invented_class_lowers_recall_only():
    assert macro_f1([("a", "a"), ("a", "z"), ("b", "b")]) == pytest.approx((2 / 3 + 1) / 2)


def test_the_interval_covers_the_true_gain_about_95_times_in_100():
    random = np.random.RandomState(0)
    covered = 0
    for _ in range(1000):
        ease = random.rand(40)
        gain = paired_gain(ease < 0.5, np.where(random.rand(40) < 0.7, ease, random.rand(40)) < 0.7)
        covered += gain.low <= 0.2 <= gain.high
    assert 930 <= covered <= 985


@pytest.mark.parametrize("size", [1, 0.5, -3.7])
def test_a_few_rows_that_all_change_alike_prove_nothing_and_many_do(size):
    def sure(rows):
        base = np.zeros(rows) if size == 1 else np.arange(rows) / 10
        gain = paired_gain(base, base + size)
        assert gain.low - 1e-9 <= size <= gain.high + 1e-9
        return gain.low * gain.high > 0

    assert [sure(rows) for rows in (1, 2, 20)] == [False, False, True]
    assert paired_gain([0.3], [0.3]).document() == {"gain": 0, "low": 0, "high": 0}


def test_the_bootstrap_is_paired_and_seeded_and_agrees_with_the_normal_interval():
    random = np.random.RandomState(0)
    base = 100 * random.rand(400)
    adapter = base + random.normal(0.2, 1, 400)
    gain, margin = paired_gain(base, adapter), 1.96 * np.std(adapter - base) / 20
    assert (gain.low, gain.high) == pytest.approx(
        (gain.gain - margin, gain.gain + margin), abs=0.01
    )
    assert paired_gain(base, adapter) == gain


def test_the_bootstrap_of_many_rows_takes_little_memory(monkeypatch):
    """All 200 resamples at once would take 320 MB."""
    monkeypatch.setattr("orchestrator.evaluation.statistics.RESAMPLES", 200)
    paired_gain([0, 0], [0.5, 1])  # It imports scipy.
    base, adapter = np.random.RandomState(0).rand(2, 100_000).tolist()
    tracemalloc.start()
    paired_gain(base, adapter)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_a_few_votes_that_all_tie_leave_room_for_a_difference():
    few, many = (paired_gain([0.5] * size, [0.5] * size) for size in (8, 800))
    assert few.low < -0.05 < many.low < 0 == few.gain
