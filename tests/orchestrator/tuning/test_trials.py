import pytest

from orchestrator import InputError
from orchestrator.tuning.trials import Trials
from trainers.job import ObjectiveSpec


def test_losses_of_different_objectives_are_not_compared():
    trials = Trials(None)
    for beta in (0.1, 0.2):
        trials.refuse_another_objective(ObjectiveSpec("dpo", {"beta": beta}))
    with pytest.raises(InputError, match="different objectives"):
        trials.refuse_another_objective(ObjectiveSpec("orpo", {"beta": 0.1}))
