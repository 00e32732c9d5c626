"""The verdicts on several runs: a sweep's trials, or runs that are compared. Pure."""

import math
from collections import Counter
from collections.abc import Sequence

from orchestrator.config.keys import flattened
from orchestrator.evaluation.metrics import verdict_metrics
from orchestrator.evaluation.scoring import direction
from orchestrator.evaluation.statistics import paired_gain
from orchestrator.reporting.formatting import counted, gain_with_interval, loss, score, setting
from orchestrator.reporting.reading import Run, Sweep
from orchestrator.reporting.verdict import Finding, Tone, is_blind
from orchestrator.runs.scores import Scores
from orchestrator.runs.sweep import Trial


def sweep_findings(sweep: Sweep) -> list[Finding]:
    document, best = sweep.record, sweep.record.best
    trials = document.trials
    if best:
        params = ", ".join(f"{key} {setting(value)}" for key, value in best.params.items())
        reason = f"{params}. {best.measure.capitalize()} {loss(best.loss)}."
        others = [t for t in ranked(trials, best) if t.can_win and t.best_step][1:]
        if others:
            reason += f" Next was trial {others[0].number}, with {loss(others[0].loss)}."
        if best.score is not None:
            reason += " It won among the finalists by its answers, as sweep.rank_by asks."
        if ties := document.ties_in_words():
            reason += f" {ties}"
        question = "Which trial won?" if sweep.winner else "Which trial leads?"
        winner = Finding(question, "good", f"Trial {best.number}", reason)
    else:
        winner = Finding("Which trial won?", "bad", "None", "No trial has given a result.")
    fates = Counter(trial.status.replace("_", " ") for trial in trials)
    reason = ", ".join(f"{count} {fate}" for fate, count in fates.most_common()) + "."
    steps, unpruned = document.steps_run, document.steps_unpruned
    if 0 < steps < unpruned:
        reason += f" Run to the end, all would have taken {unpruned:,} steps."
    cost = f"{counted(len(trials), 'trial')}, {counted(steps, 'step')}"
    tone: Tone = "warn" if fates["failed"] else "plain"
    return [winner, Finding("What was tried?", tone, cost, reason if trials else "")]


def ranked(trials: list[Trial], best: Trial | None) -> list[Trial]:
    def place(trial: Trial) -> tuple[bool, bool, float]:
        value = math.inf if trial.loss is None else trial.loss
        return not best or trial.number != best.number, not trial.can_win, value

    return sorted(trials, key=place)


def _tested(runs: Sequence[Run]) -> list[tuple[Run, Scores]]:
    return [(run, scores) for run in runs if (scores := run.latest_test) and is_blind(scores)]


def common_metric(runs: Sequence[Run]) -> str | None:
    tests = [scores for _, scores in _tested(runs)]
    names = verdict_metrics(tests[0]) if tests else []
    names = [name for name in names if all(name in scores.gain for scores in tests)]
    met = (name for name in names if any(scores.adapter[name] for scores in tests))
    return next(met, names[0] if names else None)


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    configs = [flattened(run.record.config.stored) for run in runs]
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
    losses = [(run, run.record.best.val_loss) for run in runs if run.record.best]
    losses.sort(key=lambda pair: pair[1])
    scored = [run for run, _ in losses]
    if len(scored) < 2:
        return Finding(question, "plain", "Too early to say", "Fewer than two were validated.")
    if len({run.record.data.validation.token_sha256 for run in scored}) > 1:
        reason = "Their validation rows, templates or tokenizers differ, so their losses do too."
        return Finding(question, "warn", "They cannot be compared", reason)
    trains = (run.record.config.train for run in scored)
    if len({(train.objective, train.objective != "sft" and train.beta) for train in trains}) > 1:
        reason = "Their objectives or their values of train.beta differ, so their losses do too."
        return Finding(question, "warn", "They cannot be compared", reason)
    first, second = (loss(value) for _, value in losses[:2])
    best, next_best = (run.label for run in scored[:2])
    if first == second:
        return Finding(question, "plain", "A tie", f"{best} and {next_best} reached {first}.")
    return Finding(question, "good", best, f"{first}, to {second} for {next_best}.")


def _test_rows(run: Run, scores: Scores) -> object:
    test = scores.data or run.record.data.test
    # Runs that were trained on other rows leave other rows of one test out.
    left = tuple(line.row for line in run.predictions) if scores.seen_rows else ()
    return test and (test.file_hashes, test.kept), scores.rows, left, tuple(scores.unscored_fields)


def _best_answers(runs: Sequence[Run]) -> Finding:
    question, metric = "Which answers best?", common_metric(runs)
    tests = _tested(runs)
    if len(tests) < 2 or metric is None:
        reason = "Fewer than two have a blind test with a metric in common."
        return Finding(question, "warn", "No blind tests to compare", reason)
    if len({_test_rows(*test) for test in tests}) > 1:
        reason = "They were scored on different rows or fields."
        return Finding(question, "warn", "They cannot be compared", reason)
    tests.sort(key=lambda test: -test[1].adapter[metric])
    tested = [run for run, _ in tests]
    first, second = (score(scores.adapter[metric], metric) for _, scores in tests[:2])
    reason = f"{metric} is {first} for {tested[0].label} and {second} for {tested[1].label}"
    values = [
        [line.scores_of("adapter").get(metric) for line in run.predictions]
        for run in (tested[1], tested[0])
    ]
    pairs = [pair for pair in zip(*values, strict=False) if None not in pair]
    if not pairs or len(values[0]) != len(values[1]):
        reason += ". Without their predictions.jsonl, the noise is unknown."
        return Finding(question, "warn", tested[0].label, reason)
    gain = paired_gain(*zip(*pairs, strict=True))
    reason += f": {gain_with_interval(gain, metric)}."
    if direction(gain, metric) == "good":
        return Finding(question, "good", tested[0].label, reason)
    return Finding(question, "plain", "The best two are within the noise", reason)
