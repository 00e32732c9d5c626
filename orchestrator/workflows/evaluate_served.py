"""`raysft eval --endpoint`: the blind test through a server, beside the run's own."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

from orchestrator import events
from orchestrator.config.blind_test_section import server_url
from orchestrator.errors import InputError
from orchestrator.evaluation.chat_server import ChatServer
from orchestrator.evaluation.metrics import TEST, main_metric
from orchestrator.evaluation.predictions import Example, Prediction
from orchestrator.evaluation.scoring import SIDES, compare, direction, means_of, score_row
from orchestrator.evaluation.served import ask_server, likely_causes
from orchestrator.export.serving import ADAPTER_NAME
from orchestrator.files.atomic import write_atomically
from orchestrator.pool.pool import Pool
from orchestrator.pool.protocol import NewPool
from orchestrator.reporting.reading import read_predictions
from orchestrator.runs.events import TestedServed
from orchestrator.runs.latest_test import read_evals
from orchestrator.runs.names import PREDICTIONS_FILE
from orchestrator.runs.output import place_of
from orchestrator.runs.scores import Scores
from orchestrator.runs.served import ServedScores
from orchestrator.workflows.evaluate import OpenTest, open_test

KEY_VARIABLE, REPLY_SECONDS = "RAYSFT_ENDPOINT_API_KEY", 600
Answers = dict[str, list[Prediction]]


def evaluate_served(
    run: str | PathLike[str],
    overrides: Sequence[str] | Mapping[str, Any],
    endpoint: str,
    served_model: str | None = None,
    new_pool: NewPool = Pool,
) -> ServedScores:
    try:
        server = ChatServer(server_url(endpoint), KEY_VARIABLE, REPLY_SECONDS)
    except ValueError as error:
        raise InputError(f"--endpoint {error}.") from None
    name = served_model or server.choose_model("--served-model", ADAPTER_NAME)
    with open_test(run, overrides) as test:
        if not test.evaluator.test.examples:
            raise InputError("Training saw every test prompt. Name a file of new ones with --data.")
        own, answers = _own_answers(test, new_pool)
        asked = replace(test.evaluator.test, max_new_tokens=own.max_new_tokens or 1)
        answers["served"], counts = ask_server(server, name, asked, test.model.template)
        context = replace(test.evaluator.context, unscored=own.unscored_fields)
        base, adapter, served = (
            [score_row(one, context, TEST) for one in answers[side]] for side in (*SIDES, "served")
        )
        change = compare(adapter, served)
        metric = main_metric(compare(base, adapter)) or ""
        worse = direction(change.gain.get(metric), metric) == "bad"
        causes = likely_causes(served, adapter, base, counts, scores_worse=worse)
        (folder := test.folder_for(server.url, name)).mkdir(parents=True, exist_ok=True)
        _write_answers(folder / "served.jsonl", adapter, served)
        scores = ServedScores(
            format=ServedScores.FORMAT,
            endpoint=server.url,
            model=name,
            rows=change.rows,
            base=means_of(base),
            adapter=change.base,
            served=change.adapter,
            change=change.gain,
            same_answers=fmean(a.text == b.text for a, b in zip(served, adapter, strict=True)),
            causes=causes,
            passed=not causes,
            predictions=place_of(folder / "served.jsonl", test.mirror),
        )
        scores.write(folder / "served.json")
        events.emit(TestedServed(scores))
        events.say(f"Answers and scores: {folder}", "strong")
        return scores


def _own_answers(test: OpenTest, new_pool: NewPool) -> tuple[Scores, Answers]:
    """From the latest test that has these prompts, or else from a new one."""
    result, examples = test.result, test.evaluator.test.examples
    home, limit = result.folder.path, result.config.blind_test.max_new_tokens
    evals = read_evals(home, result.record).current
    taken = [(home, result.record.blind_test), *((home / "evals" / n, s) for n, s in evals.items())]
    for folder, scores in () if result.edited else reversed(taken):
        usable = scores and scores.max_new_tokens and limit in (None, scores.max_new_tokens)
        if scores and usable and (answers := _stored(folder, examples)):
            return scores, answers
    events.say("The run has no answers of its own to these prompts, so it takes the test first.")
    scores, folder = test.take(new_pool)
    return scores, _stored(folder, examples)


def _stored(folder: Path, examples: list[Example]) -> Answers:
    def key(turns: list[Any]) -> str:
        return json.dumps(
            [[t["role"], t["content"], t.get("tool_calls")] for t in turns], default=str
        )

    lines = list(read_predictions(folder / PREDICTIONS_FILE))
    theirs = [key([turn.document() for turn in line.prompt]) for line in lines]
    if theirs != [key(example.prompt) for example in examples]:
        return {}
    return {
        side: [
            Prediction(example, getattr(line, side), bool(line.scores_of(side).get("cut_off")))
            for example, line in zip(examples, lines, strict=True)
        ]
        for side in SIDES
    }


def _write_answers(path: Path, own: list[Prediction], served: list[Prediction]) -> None:
    lines = (
        {"source": a.example.source, "prompt": a.example.prompt}
        | {"adapter": a.raw_text, "served": b.raw_text}
        | {"scores": {"adapter": a.scores, "served": b.scores}}
        for a, b in zip(own, served, strict=True)
    )
    write_atomically(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
