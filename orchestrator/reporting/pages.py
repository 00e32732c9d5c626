"""Puts findings, charts and tables into the templates. Jinja escapes all but the charts."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from jinja2 import Environment, PackageLoader

from orchestrator.config.keys import flattened
from orchestrator.errors import InputError
from orchestrator.evaluation.metrics import label_of, metric, shown_metrics
from orchestrator.evaluation.scoring import direction
from orchestrator.planning.layout import Layout
from orchestrator.reporting import formatting, ranking, verdict
from orchestrator.reporting.canvas import PALETTE, drawing
from orchestrator.reporting.curves import Series, compared_charts, loss_chart, small_charts
from orchestrator.reporting.reading import Run, Sweep
from orchestrator.reporting.samples import answers_to_read, worse_answers
from orchestrator.reporting.sweep_charts import colour_of, sweep_charts
from orchestrator.runs.record import Record, RecordedAttempt
from orchestrator.wording import amount, engine_name

FILTERS = (
    formatting.change, formatting.clipped, formatting.counted, formatting.loss, formatting.score,
    formatting.setting, verdict.is_blind, amount, direction, label_of, metric, shown_metrics,
)  # fmt: skip
TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
TEMPLATES.filters |= {function.__name__: function for function in FILTERS}


def page_of(subjects: Sequence[Run | Sweep], share: bool) -> str:
    with drawing():
        if len(subjects) > 1:
            return _comparison_page([_as_run(subject) for subject in subjects], share)
        if isinstance(subject := subjects[0], Sweep):
            return _sweep_page(subject, share)
        about = _about(subject, share)
        return TEMPLATES.get_template("run.html").render(about, title=subject.label, share=share)


def _as_run(subject: Run | Sweep) -> Run:
    if isinstance(subject, Run):
        return subject
    if subject.winner is None:
        raise InputError(
            f"The sweep {subject.record.name} has no winner to compare. Name its trials' folders."
        )
    return subject.winner


def _sweep_page(sweep: Sweep, share: bool) -> str:
    document = sweep.record
    trials = ranking.ranked(document.trials, document.best)
    return TEMPLATES.get_template("sweep.html").render(
        title=document.name,
        share=share,
        sweep=document,
        sweep_findings=ranking.sweep_findings(sweep),
        sweep_charts=sweep_charts(sweep),
        trials=[(trial, colour_of(trial, sweep)) for trial in trials],
        keys=list(dict.fromkeys(key for trial in trials for key in trial.params)),
        **(_about(sweep.winner, share, small=False) if sweep.winner else {}),
    )


def _comparison_page(runs: Sequence[Run], share: bool) -> str:
    names = Counter(run.label for run in runs)
    runs = [
        replace(run, label=f"{run.label} ({number})") if names[run.label] > 1 else run
        for number, run in enumerate(runs, 1)
    ]
    series = [Series(run, run.label, PALETTE[n % len(PALETTE)], 1.8) for n, run in enumerate(runs)]
    return TEMPLATES.get_template("comparison.html").render(
        title=f"{len(runs)} runs compared",
        share=share,
        series=series,
        findings=ranking.compared_findings(runs),
        metric=ranking.common_metric(runs),
        differences=ranking.differences(runs),
        charts=compared_charts(series),
    )


def _about(run: Run, share: bool, *, small: bool = True) -> dict[str, Any]:
    record = run.record
    scores = run.latest_test
    regression, shown = scores and scores.regression, [] if share else run.predictions
    return {
        "run": run,
        "record": record,
        "findings": verdict.findings(run),
        "engine": engine_name(record.config.parallel.model_dump()),
        "duration": _duration(record.attempts),
        "loss_chart": loss_chart(run),
        "small_charts": small_charts(run) if small else {},
        "latest": scores,
        "selections": answers_to_read(shown, scores) if scores and shown else [],
        "worse": regression and run.regression and worse_answers(run.regression),
        "nodes": _rank_map(record),
        "settings": flattened(record.config.stored),
        "record_text": json.dumps(record.document(), indent=2, ensure_ascii=False),
    }


def _duration(attempts: list[RecordedAttempt]) -> timedelta | None:
    """Unknown if one of them was killed."""
    spans = [attempt.ended - attempt.started for attempt in attempts if attempt.ended]
    return sum(spans, timedelta()) if len(spans) == len(attempts) else None


def _rank_map(record: Record) -> list[list[dict[str, Any]]]:
    """For each node its workers, each with its place in the groups that hold more than one rank."""
    workers, parallel = record.hardware or [], record.config.parallel
    layout = Layout(len(workers), parallel.tp, parallel.cp, parallel.pp, parallel.ep, parallel.etp)
    if len(workers) % layout.replica:  # These are an earlier attempt's workers.
        layout = Layout(len(workers))
    sizes = {
        "pp": layout.pp,
        "tp": layout.tp,
        "cp": layout.cp,
        "ep": layout.ep,
        "dp": layout.dense_dp,
    }
    nodes: dict[Any, list[dict[str, Any]]] = {}
    for worker in workers:
        place = layout.coordinates(worker.rank)
        groups = {axis: place[axis] for axis, size in sizes.items() if size > 1}
        nodes.setdefault(worker.node, []).append({**worker.document(), "groups": groups})
    return list(nodes.values())
