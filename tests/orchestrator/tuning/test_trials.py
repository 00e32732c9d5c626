"""Trials and the winner, without Ray Tune."""

import json

from orchestrator.errors import WorkersLost
from orchestrator.tuning.space import Space
from orchestrator.tuning.sweep_state import Ledger, SweepFolder
from orchestrator.tuning.trials import Trials
from orchestrator.tuning.winner import crown
from tests.support.gloo import GlooPool


class LosingSlots:
    """Its workers are lost at the first order and at every second one after it."""

    orders = 0

    def run(self, inputs, work):
        self.orders += 1
        with GlooPool(inputs.config, inputs.model) as pool:
            if self.orders % 2:
                pool.run = self.lose
            return work(pool)

    def lose(self, *_):
        raise WorkersLost("A node left.")


def test_a_trial_and_the_winners_test_outlive_lost_workers(make_config, data_files):
    test = f"data.test={data_files['test']}", "blind_test.max_new_tokens=2"
    space = Space(config := make_config("sweep.space={seed: [1]}", *test))
    ledger = Ledger(config, folder := SweepFolder(config.output / "run"), None)
    trial, trials, slots = ledger.add({"seed": 1}), Trials(space, ledger), LosingSlots()
    with folder.locked():
        trials.check(trial)
        ledger.write()
        trials.advance(trial, 0, slots)
        crown(trial, trials.inputs(trial), ledger, slots)
    record = json.loads(folder.record_file.read_text())
    assert (slots.orders, record["status"], record["blind_test"]["rows"]) == (4, "finished", 5)
    assert "trial" not in record and folder.read_sweep().best.status == "completed"
