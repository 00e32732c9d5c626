"""From a config to the numbers of its job."""

import pytest

from orchestrator import InputError


def test_a_run_of_one_step_is_not_all_warm_up(make_config, train_on_gloo):
    run = train_on_gloo(make_config("train.steps=1", "train.warmup=0.05"))
    assert (run.curves["lr"], run.record["best"]["step"]) == ([3e-3], 1)


@pytest.mark.parametrize("epochs", ["1e308", "1e-300"])
def test_epochs_that_no_run_could_take_are_refused(make_config, train_on_gloo, epochs):
    with pytest.raises(InputError, match=r"train\.epochs"):
        train_on_gloo(make_config(f"train.epochs={epochs}"))
