"""The closing table: base against adapter."""

from rich.text import Text

from orchestrator.cli.terminal import Terminal
from orchestrator.evaluation.metrics import label_of, metric, shown_among, shown_metrics
from orchestrator.evaluation.scoring import direction, harm
from orchestrator.reporting.verdict import finding_of, finding_on_start
from orchestrator.runs.scores import Scores
from orchestrator.runs.served import ServedScores

MOST_METRICS, MOST_CONFUSIONS, WIDEST_LABEL = 40, 5, 40
COLOURS = {"good": "green", "bad": "red", "plain": ""}
CAUSES = {
    "template": "another chat template",
    "stop_token": "a missing stop token",
    "adapter": "the adapter is not applied",
    "quantization": "quantization",
}
TONES = COLOURS | {"warn": "yellow"}


def show_blind_test(scores: Scores, terminal: Terminal) -> None:
    _show_scores("Blind test", scores, terminal)
    if unscored := scores.unscored_fields:
        terminal.say(f"Not scored, as no answer has such a field: {', '.join(unscored)}.")
    if confusions := scores.confusions.adapter[:MOST_CONFUSIONS]:
        terminal.say("The adapter's commonest mistakes:")
    for item in confusions:
        expected, given = item.expected[:WIDEST_LABEL], item.given[:WIDEST_LABEL]
        terminal.say(f"  {item.count:>3} x {item.field}: expected {expected}, got {given}")
    if scores.rows:
        found = finding_of(scores)
        terminal.say(f"{found.question} {found.answer}. {found.reason}", TONES[found.tone])
    if scores.start:
        _show_scores("Against the start", scores.start, terminal, before="start")
        found = finding_on_start(scores.start)
        terminal.say(f"{found.question} {found.answer}. {found.reason}", TONES[found.tone])
    if regression := scores.regression:
        _show_scores("Regression set", regression, terminal)
        if regression.rows:
            _show_harm(regression, terminal)


def show_served(scores: ServedScores, terminal: Terminal) -> None:
    def cells(name: str) -> tuple[object, ...]:
        spec, change = metric(name).format, scores.change.get(name)
        base, own, served = (
            f"{s[name]:{spec}}" for s in (scores.base, scores.adapter, scores.served)
        )
        interval = f"{change.low:+{spec}} to {change.high:+{spec}}" if change else ""
        return name, base, own, Text(served, COLOURS[direction(change, name)]), interval

    names = shown_among(scores.adapter, scores.served)[:MOST_METRICS]
    headings = (
        f"Served, {scores.rows:,} rows",
        "base",
        "adapter",
        "served",
        "95% interval of the change",
    )
    terminal.table(headings, map(cells, names))
    terminal.say(
        f"{scores.same_answers:.0%} of the served answers are the run's own, letter for letter."
    )
    for cause in scores.causes:
        terminal.say(f"Likely cause: {CAUSES[cause.name]}. {cause.evidence}", "red")
    if scores.passed:
        terminal.say("The server passes: it gives what the run was tested on.", "green")


def _show_scores(title: str, scores: Scores, terminal: Terminal, before: str = "base") -> None:
    seen, why = scores.seen_rows or 0, "their prompts are in the training or validation rows"
    if not scores.rows:
        terminal.say(f"{title}: no verdict. All {seen:,} rows were left out: {why}.", "yellow")
        return
    turns = f", {scores.turns:,} turns" if scores.turns else ""
    headings = f"{title}, {scores.rows:,} rows{turns}", before, "adapter", "gain", "95% interval"
    names = shown_metrics(scores)[:MOST_METRICS]
    terminal.table(headings, (_cells(name, scores) for name in names))
    if seen:
        terminal.say(f"Further rows were left out, {seen:,} in all: {why}.")


def _cells(name: str, scores: Scores) -> tuple[object, ...]:
    base, tuned, gain = scores.base[name], scores.adapter[name], scores.gain.get(name)
    spec = metric(name).format
    change = Text(f"{tuned - base:+{spec}}", COLOURS[direction(gain, name)])
    interval = f"{gain.low:+{spec}} to {gain.high:+{spec}}" if gain else ""
    return label_of(name), f"{base:{spec}}", f"{tuned:{spec}}", change, interval


def _show_harm(scores: Scores, terminal: Terminal) -> None:
    def changes(names: list[str]) -> str:
        def change(name: str) -> str:
            spec = ".0%" if metric(name).is_rate else metric(name).format
            return f"{name} ({scores.base[name]:{spec}} to {scores.adapter[name]:{spec}})"

        return ", ".join(map(change, names[:MOST_METRICS]))

    harmed = (name for name, gain in scores.gain.items() if harm(gain.gain, name) > 0)
    unsure = [name for name in harmed if name not in scores.worse]
    if scores.worse:
        terminal.say(
            f"Worse on general prompts: {changes(scores.worse)}. The answers are in "
            "regression.jsonl. Try fewer steps, a lower train.lr, or general rows in data.train.",
            "red",
        )
    if unsure:
        terminal.say(f"Worse on general prompts, but within the noise: {changes(unsure)}.")
    if not scores.worse and not unsure:
        terminal.say("No measure of the general prompts got worse.")
