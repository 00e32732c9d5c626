"""Run and sweep folders with curves and answers of a test's choosing, around a real run's record."""

import copy
import json
import uuid
from unittest import mock

import pytest

from orchestrator import load_config
from orchestrator.evaluation.scoring import Question, Rubric, compare, mark
from orchestrator.files.atomic import write_json
from orchestrator.runs.sweep import Trial
from tests.support.tiny import write_jsonl

_made = {}


@pytest.fixture
def real_record(tmp_path_factory, tiny_model, data_files):
    """Of a run that is trained once, whichever test files ask."""
    if not _made:
        from orchestrator.workflows import train as training
        from tests.support.gloo import GlooPool

        settings = {
            "output": tmp_path_factory.mktemp("runs"),
            "model": {"path": tiny_model()},
            "data": data_files,
            "train": {"steps": 2, "global_batch": 4},
            "blind_test": {"max_new_tokens": 2},
        }
        with mock.patch.object(training, "Pool", GlooPool):
            _made.update(training.train_run(load_config(settings)).document())
    return json.loads(json.dumps(_made))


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


def marked(answers):
    """Predictions and scores for rows of (prompt, expected, the base's answer, the adapter's)."""
    lines, marks = [], {"base": [], "adapter": []}
    for row, (prompt, expected, *given) in enumerate(answers, 1):
        turns = [{"role": "user", "content": prompt}]
        question = Question(f"test.jsonl:{row}", {}, turns, expected, None)
        line = {"source": question.source, "prompt": turns, "reference": expected, "gold": None}
        line["scores"] = {}
        for side, answer in zip(marks, given, strict=True):
            marks[side].append(mark(question, answer, False, Rubric()))
            line[side], line["scores"][side] = answer, marks[side][-1].scores
        lines.append(line)
    return lines, compare(marks["base"], marks["adapter"])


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
        lines, scores = marked(answers)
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
