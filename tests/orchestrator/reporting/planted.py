"""Folders with one text planted wherever a user's data can get."""

import json

from orchestrator.files.atomic import write_json
from tests.support.folders import metrics_of, scored_answers, write_run, write_sweep
from tests.support.tiny import write_jsonl


def everywhere(text, record, folder):
    """A run and a sweep with that text wherever users' data, hosts and paths get into one."""
    answers = [(text, json.dumps({"code": text}), text, json.dumps({"code": f"not {text}"}))]
    record["config"] |= {"env": {"HOST": text}, "output": f"/{text}"}
    record["config"]["model"] |= {"path": f"/{text}", "template_args": {"persona": text}}
    record["config"]["parallel"]["labels"] = {text: text}
    record["config"]["tracking"]["host"] = record["template"]["text"] = text
    record["model"]["path"] = record["data"]["train"]["files"][0]["path"] = f"/{text}"
    record["hardware"][0] |= {"host": text, "node": text}
    record |= {"warnings": [text], "error": {"stage": "training", "message": text}, "later": text}
    record["attempts"][0] |= {"later": text, "cause": text}
    run = write_run(folder / "run", record, metrics_of([3, 2, 1]), answers)
    lines, scores = scored_answers([(text, text, text, "lost")])
    write_jsonl(run / "regression.jsonl", lines)
    stored = json.loads((run / "record.json").read_text())
    stored["blind_test"]["regression"] = scores.document() | {"data": record["data"]["train"]}
    write_json(run / "record.json", stored)
    trials = [
        ({"train.lr": 1e-3, "data.train": text}, "completed", [3, 2, 1]),
        ({"train.lr": 1e-5, "data.train": "b"}, "pruned", [3, 2.9]),
        ({"train.lr": 1e-1, "data.train": "b"}, "diverged", [3]),
        ({"train.lr": 1e-4, "data.train": "b"}, "out_of_time", None),
    ]
    sweep = write_sweep(folder / "sweep", record, trials, answers)
    stored = json.loads((sweep / "sweep.json").read_text())
    stored["trials"][2]["error"], stored["hints"] = text, [text]
    write_json(sweep / "sweep.json", stored)
    return run, sweep
