"""Shows a command's events as it runs."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from orchestrator import events
from orchestrator.cli.streams import Forgiving
from orchestrator.wording import printable

PLAIN_LINE_SECONDS = 10
STYLES = {"plain": "", "strong": "bold", "faint": "dim", "caution": "yellow", "bad": "red"}


class _Console(Console):
    """Rich's own would end the process at a broken pipe, also in a program that calls our API."""

    @property
    def file(self) -> Any:
        return Forgiving(super().file)

    @file.setter
    def file(self, file: Any) -> None:
        self._file = file


class Terminal:
    """Listens for lines, warnings and progress. Views draw the other events on it."""

    def __init__(self, *, to_stderr: bool = False) -> None:
        self.warnings = events.Warnings()
        self.console = _Console(stderr=to_stderr, markup=False, emoji=False, highlight=False)
        if not self.console.is_terminal and "COLUMNS" not in os.environ:
            self.console.width = 120
        self._bars: dict[str, _Bar] = {}

    def __call__(self, event: object) -> None:
        match event:
            case events.Said(text, "error"):
                self.error(text)
            case events.Said(text, tone):
                self.say(text, STYLES[tone])
            case events.Warned(text) if text not in self.warnings:
                self.warnings.append(text)
                self._labelled("warning", "yellow", text)
            case events.Progressed(label, ended=True):
                self._bars.pop(label).close()
            case events.Progressed(label, total, done, None):
                self._bars[label] = _Bar(self, label, total, done)
            case events.Progressed(label, _, done, str(status)):
                self._bars[label].advance(done, status)

    def say(self, text: str, style: str = "") -> None:
        self.console.print(Text(printable(text), style), soft_wrap=True)

    def error(self, text: str) -> None:
        self._labelled("error", "red", text)

    def show(self, renderable: RenderableType) -> None:
        self.console.print(renderable)

    def table(
        self,
        headings: Iterable[str],
        rows: Iterable[Iterable[object]],
        *,
        left: Container[int] = (0,),
        compact: bool = False,
    ) -> None:
        """Columns are aligned to the right, but for those in `left`. A cell may be a styled `Text`."""
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=compact)
        for index, heading in enumerate(headings):
            table.add_column(heading, justify="left" if index in left else "right", overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(str(c)), getattr(c, "style", "")) for c in row))
        self.show(table)

    def _labelled(self, label: str, colour: str, text: str) -> None:
        line = Text.assemble((f"{label}: ", f"bold {colour}"), printable(text))
        self.console.print(line, soft_wrap=True)


class _Bar:
    """A bar on a terminal; elsewhere, a line now and then."""

    def __init__(self, terminal: Terminal, label: str, total: int, done: int) -> None:
        self._terminal, self._label, self._total, self._first = terminal, label, total, done
        self._started, self._last_line = time.monotonic(), -float(PLAIN_LINE_SECONDS)
        status = TextColumn("{task.description}")
        columns = TextColumn(label), BarColumn(24), MofNCompleteColumn(), status
        self._bar = Progress(
            *columns, console=terminal.console, transient=True, refresh_per_second=2
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        if terminal.console.is_terminal:
            self._bar.start()

    def advance(self, done: int, status: str) -> None:
        elapsed = time.monotonic() - self._started
        left = round(elapsed / max(1, done - self._first) * (self._total - done))
        status = f"{status}  {timedelta(seconds=left)} left".strip()
        if self._terminal.console.is_terminal:
            self._bar.update(self._task, completed=done, description=status)
        elif elapsed - self._last_line >= PLAIN_LINE_SECONDS or done == self._total:
            self._last_line = elapsed
            self._terminal.say(f"{self._label} {done}/{self._total}  {status}")

    def close(self) -> None:
        self._bar.live.stop()


@contextmanager
def showing(
    *views: Callable[[Terminal], events.Listener], verbose: bool = False, to_stderr: bool = False
) -> Iterator[Terminal]:
    """A command's events within are shown. Enter it before the libraries are imported."""
    terminal = Terminal(to_stderr=to_stderr)
    if not verbose:
        quiet_libraries()
    listeners: list[events.Listener] = [terminal, *(view(terminal) for view in views)]
    with events.setting(events.verbose, verbose), events.muted(), events.listening(*listeners):
        yield terminal


def quiet_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if "transformers" in sys.modules:
        logging.getLogger("transformers").setLevel(logging.ERROR)
    # Whenever PEFT is imported, it asks for a 4-bit kernel that raysft does not use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(ray|transformers|huggingface_hub|torch|peft)\b")
