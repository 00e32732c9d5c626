"""Run and sweep folders with curves and answers of a test's choosing, around a real run's record."""

import copy
import json
import uuid

import pytest

from orchestrator import load_config
from orchestrator.evaluation.metrics import TEST
from orchestrator.evaluation.predictions import Example, Prediction, ScoringContext
from orchestrator.evaluation.scoring import compare, score_row
from orchestrator.files.atomic import write_json
from orchestrator.reporting.reading import read_folder
from orchestrator.runs.sweep import Trial
from tests.support.tiny import write_jsonl

# Rows for `scored_answers`.
GAINED, LOST = ("gained", "yes", "no", "yes"), ("lost", "yes", "yes", "no")
KEPT, MISSED = ("kept", "yes", "yes", "yes"), ("missed", "yes", "no", "no")
_made = {}


@pytest.fixture
def real_record(tmp_path_factory, tiny_model, data_files, train_on_gloo):
    """Of a run that is trained once, whichever test files ask."""
    if not _made:
        settings = {
            "output": tmp_path_factory.mktemp("runs"),
            "model": {"path": tiny_model()},
            "data": data_files,
            "train": {"steps": 2, "global_batch": 4},
            "blind_test": {"max_new_tokens": 2},
        }
        _made.update(train_on_gloo(load_config(settings)).record)
    return json.loads(json.dumps(_made))


@pytest.fixture
def make_run(real_record, tmp_path):
    def make(validation=(3, 1), train=None, answers=None, name="run", **changes):
        metrics = metrics_of(validation, train)
        return read_folder(write_run(tmp_path / name, real_record, metrics, answers, **changes))

    return make


def metrics_of(validation, train=None, every=2):
    """`validation` holds a loss for steps 0, `every`, ...; `train` one for each stretch between."""
    lines = [{"step": 0, "val_loss": validation[0]}]
    for stretch, (val_loss, loss) in enumerate(
        zip(validation[1:], train or validation[1:], strict=True)
    ):
        for step in range(stretch * every + 1, (stretch + 1) * every + 1):
            lines.append({"step": step, "loss": loss, "lr": 1e-3, "tokens": 8, "step_seconds": 0.5})
        lines.append({"step": step, "val_loss": val_loss})
    return lines


def scored(example, answer, cut_off=False, context=None):
    return score_row(Prediction(example, answer, cut_off), context or ScoringContext(), TEST)


def scored_answers(answers):
    """Predictions and scores for rows of (prompt, expected, the base's answer, the adapter's)."""
    lines, rows = [], {"base": [], "adapter": []}
    for row, (prompt, expected, *given) in enumerate(answers, 1):
        turns = [{"role": "user", "content": prompt}]
        example = Example(f"test.jsonl:{row}", {}, turns, expected, None, row)
        line = {"source": example.source, "prompt": turns, "reference": expected, "gold": None}
        line["scores"] = {}
        for side, answer in zip(rows, given, strict=True):
            rows[side].append(scored(example, answer))
            line[side], line["scores"][side] = answer, rows[side][-1].scores
        lines.append(line)
    return lines, compare(rows["base"], rows["adapter"])


def edit_json(file, change):
    change(document := json.loads(file.read_text()))
    write_json(file, document)


def write_run(folder, record, metrics, answers=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    best = min((line for line in metrics if "val_loss" in line), key=lambda x: x["val_loss"])
    record = copy.deepcopy(record) | {
        "name": folder.name,
        "best": {"step": best["step"], "val_loss": best["val_loss"]},
        "last_step": metrics[-1]["step"],
        "blind_test": None,
    }
    record["attempts"][0]["id"] = uuid.uuid5(uuid.NAMESPACE_URL, str(folder)).hex
    if answers:
        lines, scores = scored_answers(answers)
        record["blind_test"] = scores.document()
        write_jsonl(folder / "predictions.jsonl", lines)
    write_jsonl(folder / "metrics.jsonl", metrics)
    write_json(folder / "record.json", record | changes)
    return folder


def write_sweep(folder, record, trials, answers=None):
    """`trials` are (params, status, validation losses); the first wins, and no losses is no folder."""
    listed = []
    for number, (params, status, losses) in enumerate(trials):
        place = f"trials/{number:03}"
        entry = Trial.new(number, params).document() | {"status": status}
        if losses:
            own = copy.deepcopy(record)
            own["config"]["train"]["lr"] = params.get("train.lr", 1e-4)
            own["config"]["lora"]["rank"] = params.get("lora.rank", 8)
            trial = {"sweep": folder.name, "number": number, "params": params}
            ending = "finished" if status == "completed" else "paused"
            write_run(folder / place, own, metrics_of(losses), trial=trial, status=ending)
            entry |= {"steps": 2 * len(losses) - 2, "best_val_loss": min(losses)}
            entry["best_step"] = 2 * losses.index(min(losses))
            if number == 0:
                write_run(folder, own, metrics_of(losses), answers)
        listed.append(entry)
    best = listed[0] if trials[0][2] else None
    document = {"format": 1, "name": folder.name, "status": "finished" if best else "failed"}
    document |= {"rungs": [2, 6], "trials": listed, "best": best, "hints": []}
    document |= {"error": None, "seconds": 1.0, "warnings": [], "config": record["config"]}
    document |= {"steps_run": sum(t["steps"] for t in listed), "steps_unpruned": 6 * len(listed)}
    folder.mkdir(exist_ok=True)
    write_json(folder / "sweep.json", document)
    return folder
