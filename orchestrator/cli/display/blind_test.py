"""The closing table: base against adapter."""

from rich import box
from rich.table import Table
from rich.text import Text

from orchestrator.cli.terminal import Terminal
from orchestrator.evaluation.metrics import metric, shown_metrics
from orchestrator.evaluation.scoring import direction, harm
from orchestrator.runs.scores import Scores
from orchestrator.wording import printable

MOST_METRICS, MOST_CONFUSIONS, WIDEST_LABEL = 40, 5, 40
COLOURS = {"good": "green", "bad": "red", "plain": ""}


def score_table(title: str, scores: Scores) -> Table:
    table = Table(f"{title}, {scores.rows:,} rows", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("base", "adapter", "gain", "95% interval"):
        table.add_column(heading, justify="right", no_wrap=True)
    for name in shown_metrics(scores)[:MOST_METRICS]:
        base, tuned, gain = scores.base[name], scores.adapter[name], scores.gain.get(name)
        spec = metric(name).format
        change = Text(f"{tuned - base:+{spec}}", COLOURS[direction(gain, name)])
        interval = f"{gain.low:+{spec}} to {gain.high:+{spec}}" if gain else ""
        table.add_row(Text(printable(name)), f"{base:{spec}}", f"{tuned:{spec}}", change, interval)
    return table


def show_blind_test(scores: Scores, terminal: Terminal) -> None:
    _show_scores("Blind test", scores, terminal)
    if unscored := scores.unscored_fields:
        terminal.say(f"Not scored, as no answer has such a field: {', '.join(unscored)}.")
    if confusions := scores.confusions.adapter[:MOST_CONFUSIONS]:
        terminal.say("The adapter's commonest mistakes:")
    for item in confusions:
        expected, given = item.expected[:WIDEST_LABEL], item.given[:WIDEST_LABEL]
        terminal.say(f"  {item.count:>3} x {item.field}: expected {expected}, got {given}")
    if regression := scores.regression:
        _show_scores("Regression set", regression, terminal)
        if regression.rows:
            _show_harm(regression, terminal)


def _show_scores(title: str, scores: Scores, terminal: Terminal) -> None:
    seen, why = scores.seen_rows or 0, "their prompts are in the training or validation rows"
    if not scores.rows:
        terminal.say(f"{title}: no verdict. All {seen:,} rows were left out: {why}.", "yellow")
        return
    terminal.show(score_table(title, scores))
    if seen:
        terminal.say(f"{seen:,} more rows were left out: {why}.")


def _show_harm(scores: Scores, terminal: Terminal) -> None:
    def changes(names: list[str]) -> str:
        return ", ".join(
            f"{name} ({scores.base[name]:.0%} to {scores.adapter[name]:.0%})"
            for name in names[:MOST_METRICS]
        )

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
