from hypothesis import given
from hypothesis import strategies as st

from orchestrator.tuning.rungs import averaged_steps, halving_shares, rescaled, rung_steps


def rungs(trials, steps, eval_every, earliest=3, reduction=3):
    return rung_steps(halving_shares(trials, reduction), steps, eval_every, earliest)


def test_rungs_lie_near_a_ninth_and_a_third_and_take_a_validation_that_is_close():
    assert rungs(12, 45, 5) == rungs(12, 45, 45) == [5, 15]
    assert rungs(12, 60, 12) == [7, 24]
    assert rungs(8, 27, 6) == [3, 9]
    assert (rungs(3, 45, 5), rungs(1, 45, 5)) == ([15], [])


@given(*(st.integers(*ends) for ends in ((1, 1000), (1, 5000), (1, 500), (1, 99), (2, 16))))
def test_rungs_ascend_between_the_warm_up_and_the_end(trials, steps, every, earliest, reduction):
    found = rungs(trials, steps, every, earliest, reduction)
    assert found == sorted(set(found)) and all(earliest <= rung < steps for rung in found)
    for times in (1, 2):
        own = [rescaled(rung, steps, every, times * steps, every) for rung in found]
        assert own == [times * rung for rung in found]


@given(st.integers(1, 10**6))
def test_a_few_steps_of_the_last_third_are_averaged(rung):
    steps = averaged_steps(rung)
    assert list(steps) == sorted(set(steps)) and len(steps) <= 8
    assert 2 * rung / 3 < steps[0] + 1 and steps[-1] == rung
