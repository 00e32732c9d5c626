"""Reading, comparing and blind-testing finished runs."""

import json

import pytest

from orchestrator.workflows.evaluate import evaluate_run
from tests.support.gloo import GlooPool
from tests.support.tiny import read_jsonl

CURVES = ("loss", "grad_norm", "lr", "val_loss")


class Run:
    def __init__(self, folder):
        self.folder = folder
        self.record = json.loads((folder / "record.json").read_text())
        self.metrics = read_jsonl(folder / "metrics.jsonl")
        self.curves = {name: self.curve(name) for name in CURVES}

    def curve(self, name):
        return [line[name] for line in self.metrics if name in line]

    def steps_with(self, name):
        return [line["step"] for line in self.metrics if name in line]

    @property
    def predictions(self):
        return read_jsonl(self.folder / "predictions.jsonl")


def evaluate_on_gloo(folder, overrides=(), new_pool=GlooPool):
    """`orchestrator.evaluate` with all its real parts but Ray."""
    return evaluate_run(folder, overrides, new_pool).document()


def assert_same_curves(found, expected, tolerance=1e-4):
    assert len(expected["loss"]) >= 5
    # Curves that stand still would agree whatever the optimizer did.
    assert abs(expected["val_loss"][-1] - expected["val_loss"][0]) > 0.01
    for name in CURVES:
        within = 1e-12 if name == "lr" else tolerance
        assert found[name] == pytest.approx(expected[name], abs=within), name
