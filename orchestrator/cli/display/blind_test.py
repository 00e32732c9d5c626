"""The closing table: base against adapter."""

from rich import box
from rich.table import Table
from rich.text import Text

from orchestrator.cli.terminal import Terminal
from orchestrator.runs.scores import FAULTS, Scores
from orchestrator.wording import metric_format, printable

MOST_METRICS, MOST_CONFUSIONS, WIDEST_LABEL = 40, 5, 40


def score_table(title: str, scores: Scores) -> Table:
    table = Table(f"{title}, {scores.rows:,} rows", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("base", "adapter", "gain", "95% interval"):
        table.add_column(heading, justify="right", no_wrap=True)
    for name, value in list(scores.adapter.items())[:MOST_METRICS]:
        base = scores.base.get(name)
        if base is None or (
            name == "valid_json" and not (base or value or "all_fields" in scores.base)
        ):
            continue
        rate, change = metric_format(name), f"+{metric_format(name)}"
        interval, style = "", ""
        if gain := scores.gain.get(name):
            interval = f"{gain.low:{change}} to {gain.high:{change}}"
            if gain.low > 0 or gain.high < 0:
                style = "green" if (gain.gain > 0) != (name in FAULTS) else "red"
        cells = (
            f"{base:{rate}}",
            f"{value:{rate}}",
            Text(f"{value - base:{change}}", style),
            interval,
        )
        table.add_row(Text(printable(name)), *cells)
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

    unsure = [
        name
        for name, gain in scores.gain.items()
        if name not in scores.worse and gain.gain * (-1 if name in FAULTS else 1) < 0
    ]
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
