"""Shows answers as they grow: as plain text, or on a terminal in two columns."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from orchestrator.wording import printable

if TYPE_CHECKING:
    from orchestrator.chat.session import Show


@contextmanager
def showing(sides: Sequence[str]) -> Iterator["Show"]:
    console = Console(markup=False, emoji=False, highlight=False)
    if len(sides) > 1 and console.is_terminal:
        yield from _in_columns(sides, console)
    else:
        yield from _in_lines(labelled=len(sides) > 1)


def _in_lines(*, labelled: bool) -> Iterator["Show"]:
    written: dict[str, int] = {}

    def show(side: str, text: str) -> None:
        if side not in written:
            sys.stdout.write("\n" * bool(written) + (f"{side}: " if labelled else ""))
        sys.stdout.write(printable(text[written.get(side, 0) :]))
        sys.stdout.flush()
        written[side] = max(len(text), written.get(side, 0))

    try:
        yield show
    finally:
        if written:
            print(flush=True)


def _in_columns(sides: Sequence[str], console: Console) -> Iterator["Show"]:
    answers = dict.fromkeys(sides, "")

    def table() -> Table:
        # Room is left for the echo of Ctrl-C, which would wrap and leave a stale line behind.
        columns = Table(box=box.MINIMAL, width=console.width - 3, show_edge=False)
        for side in sides:
            columns.add_column(side, ratio=1, overflow="fold")
        columns.add_row(*(Text(printable(answers[side])) for side in sides))
        return columns

    with Live(console=console, get_renderable=table, refresh_per_second=10):
        yield answers.__setitem__
