"""The verdicts on several runs: a sweep's trials, or runs that are compared. Pure."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from orchestrator.config.keys import flattened
from orchestrator.evaluation.statistics import paired_gain
from orchestrator.reporting.reading import Run, Sweep
from orchestrator.reporting.verdict import Finding, Tone, direction, is_blind
from orchestrator.reporting.wording import counted, gain_with_interval, loss, score, setting
from orchestrator.runs.scores import leading_metrics


def sweep_findings(sweep: Sweep) -> list[Finding]:
    document, best = sweep.document, sweep.document["best"]
    trials = document["trials"]
    if best:
        params = ", ".join(f"{key} {setting(value)}" for key, value in best["params"].items())
        reason = f"{params}. Validation loss {loss(best['best_val_loss'])}."
        others = [t for t in ranked(trials, best) if t["best_val_loss"] is not None][1:]
        if others:
            reason += (
                f" Next was trial {others[0]['number']}, with {loss(others[0]['best_val_loss'])}."
            )
        question = "Which trial won?" if sweep.winner else "Which trial leads?"
        winner = Finding(question, "good", f"Trial {best['number']}", reason)
    else:
        winner = Finding("Which trial won?", "bad", "None", "No trial has given a result.")
    fates = Counter(trial["status"].replace("_", " ") for trial in trials)
    reason = ", ".join(f"{count} {fate}" for fate, count in fates.most_common()) + "."
    steps, unpruned = document.get("steps_run") or 0, document.get("steps_unpruned") or 0
    if 0 < steps < unpruned:
        reason += f" Run to the end, all would have taken {unpruned:,} steps."
    cost = f"{counted(len(trials), 'trial')}, {counted(steps, 'step')}"
    tone: Tone = "warn" if fates["failed"] else "plain"
    return [winner, Finding("What was tried?", tone, cost, reason if trials else "")]


def ranked(trials: list[dict[str, Any]], best: dict[str, Any] | None) -> list[dict[str, Any]]:
    def place(trial: dict[str, Any]) -> tuple[bool, bool, float]:
        value = trial["best_val_loss"]
        return not best or trial["number"] != best["number"], value is None, value or 0

    return sorted(trials, key=place)


def common_metric(runs: Sequence[Run]) -> str | None:
    tests = [scores for run in runs if is_blind(scores := run.record["blind_test"])]
    names = leading_metrics(tests[0]) if tests else []
    names = [name for name in names if all(name in scores["gain"] for scores in tests)]
    met = (name for name in names if any(scores["adapter"][name] for scores in tests))
    return next(met, names[0] if names else None)


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    configs = [flattened(run.record["config"]) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "name")
    return {
        key: [setting(config[key]) if key in config else "" for config in configs]
        for key in keys
        if any(config.get(key) != configs[0].get(key) for config in configs)
    }


def compared_findings(runs: Sequence[Run]) -> list[Finding]:
    return [_lowest_loss(runs), _best_answers(runs)]


def _lowest_loss(runs: Sequence[Run]) -> Finding:
    question = "Which has the lowest validation loss?"
    scored = sorted(
        (run for run in runs if run.record["best"]), key=lambda r: r.record["best"]["val_loss"]
    )
    if len(scored) < 2:
        return Finding(question, "plain", "Too early to say", "Fewer than two were validated.")
    if len({run.record["data"]["validation"]["token_sha256"] for run in scored}) > 1:
        reason = "Their validation rows, templates or tokenizers differ, so their losses do too."
        return Finding(question, "warn", "They cannot be compared", reason)
    first, second = (loss(run.record["best"]["val_loss"]) for run in scored[:2])
    if first == second:
        return Finding(question, "plain", "A tie", f"{_both(scored)} reached {first}.")
    return Finding(
        question, "good", scored[0].label, f"{first}, to {second} for {scored[1].label}."
    )


def _both(runs: Sequence[Run]) -> str:
    return f"{runs[0].label} and {runs[1].label}"


def _test_rows(run: Run) -> Any:
    test, scores = run.record["data"]["test"], run.record["blind_test"]
    files = tuple(file["sha256"] for file in test["files"])
    # Runs that were trained on other rows leave other rows of one test out.
    left = tuple(line.get("row") for line in run.predictions) if scores.get("seen_rows") else ()
    return files, test["kept"], scores["rows"], left, tuple(scores.get("unscored_fields", ()))


def _best_answers(runs: Sequence[Run]) -> Finding:
    question, metric = "Which answers best?", common_metric(runs)
    tested = [run for run in runs if is_blind(run.record["blind_test"])]
    if len(tested) < 2 or metric is None:
        reason = "Fewer than two have a blind test with a metric in common."
        return Finding(question, "warn", "No blind tests to compare", reason)
    if len(set(map(_test_rows, tested))) > 1:
        return Finding(
            question,
            "warn",
            "They cannot be compared",
            "They were scored on different rows or fields.",
        )
    tested.sort(key=lambda run: -run.record["blind_test"]["adapter"][metric])
    first, second = (score(r.record["blind_test"]["adapter"][metric], metric) for r in tested[:2])
    reason = f"{metric} is {first} for {tested[0].label} and {second} for {tested[1].label}"
    marks = [
        [line.get("scores", {}).get("adapter", {}).get(metric) for line in run.predictions]
        for run in (tested[1], tested[0])
    ]
    pairs = [pair for pair in zip(*marks, strict=False) if None not in pair]
    if not pairs or len(marks[0]) != len(marks[1]):
        reason += ". Without their predictions.jsonl, the noise is unknown."
        return Finding(question, "warn", tested[0].label, reason)
    gain = paired_gain(*zip(*pairs, strict=True))
    reason += f": {gain_with_interval(gain, metric)}."
    if direction(gain, metric) == "good":
        return Finding(question, "good", tested[0].label, reason)
    return Finding(question, "plain", "The best two are within the noise", reason)
