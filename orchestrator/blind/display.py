"""The closing table: base against adapter."""

from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from orchestrator.terminal import Terminal, printable

MOST_METRICS, MOST_CONFUSIONS, WIDEST_LABEL = 40, 5, 40


def show_blind_test(scores: dict[str, Any], terminal: Terminal) -> None:
    table = Table(f"Blind test, {scores['rows']:,} rows", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("base", "adapter", "gain", "95% interval"):
        table.add_column(heading, justify="right", no_wrap=True)
    for name, value in list(scores["adapter"].items())[:MOST_METRICS]:
        base = scores["base"].get(name)
        if base is None or (
            name == "valid_json" and not (base or value or "all_fields" in scores["base"])
        ):
            continue
        rate, change = (".3f", "+.3f") if name.startswith("scorer.") else (".1%", "+.1%")
        interval, style = "", ""
        if gain := scores["gain"].get(name):
            interval = f"{gain['low']:{change}} to {gain['high']:{change}}"
            if gain["low"] > 0 or gain["high"] < 0:
                style = "green" if (gain["gain"] > 0) != (name == "cut_off") else "red"
        cells = (
            f"{base:{rate}}",
            f"{value:{rate}}",
            Text(f"{value - base:{change}}", style),
            interval,
        )
        table.add_row(Text(printable(name)), *cells)
    terminal.show(table)
    if confusions := scores["confusions"]["adapter"][:MOST_CONFUSIONS]:
        terminal.say("The adapter's commonest mistakes:")
    for item in confusions:
        expected, given = (item[side][:WIDEST_LABEL] for side in ("expected", "given"))
        terminal.say(f"  {item['count']:>3} x {item['field']}: expected {expected}, got {given}")
    if cut := scores["adapter"]["cut_off"]:
        terminal.warn(
            f"{cut:.0%} of the adapter's answers were cut off at {scores['max_new_tokens']} tokens. "
            "If they were going well, raise blind_test.max_new_tokens."
        )
