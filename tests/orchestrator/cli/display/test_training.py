from orchestrator import events
from orchestrator.runs.events import Validated


def test_a_validation_is_shown_whatever_metrics_its_objective_has(capsys):
    events.emit(Validated({"step": 3, "val_loss": 0.5, "val_margin": 1.0}))
    events.emit(Validated({"step": 6, "val_loss": 0.25, "val_token_accuracy": 0.5}))
    assert capsys.readouterr().out.splitlines() == [
        "step     3  validation loss 0.5000",
        "step     6  validation loss 0.2500  token accuracy 50.0%",
    ]
