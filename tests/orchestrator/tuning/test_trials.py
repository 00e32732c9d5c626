import pytest

from orchestrator import InputError
from orchestrator.tuning.trials import Trials
from trainers.job import ObjectiveSpec


def test_losses_of_different_objectives_are_not_compared():
    trials = Trials(None)
    for _ in range(2):
        trials.refuse_another_objective(ObjectiveSpec("pairs", {"beta": 0.1}))
    with pytest.raises(InputError, match="different objectives"):
        trials.refuse_another_objective(ObjectiveSpec("pairs", {"beta": 0.2}))
