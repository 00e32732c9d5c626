from types import SimpleNamespace

import pytest

from orchestrator import RunFailed
from orchestrator.runs.sweep import Trial
from orchestrator.tuning.winner import choose_winner


def test_time_that_ends_between_a_rung_and_the_first_validation_is_named_as_the_cause():
    trial = Trial.new(1, {})
    trial.status, trial.best_step, trial.rung_losses = "out_of_time", 0, [1.0]
    with pytest.raises(RunFailed, match=r"Raise sweep\.minutes"):
        choose_winner(SimpleNamespace(best=trial, trials=[trial]))
