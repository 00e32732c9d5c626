"""What a command's events look like, on a terminal and in a log."""

import os
import pty
from contextlib import redirect_stdout, suppress

from orchestrator import events
from orchestrator.cli.terminal import showing

CLEAR_LINE, SHOW_CURSOR = "\x1b[2K", "\x1b[?25h"


def take_steps():
    with showing(), events.progress("step", 4, done=1) as advance:
        for step in (2, 3, 4):
            advance(step, f"loss {1 / step:.2f}")


def test_a_terminal_gets_a_bar_that_is_cleared_at_its_end(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    screen, device = pty.openpty()
    with os.fdopen(device, "w", encoding="utf-8") as stream, redirect_stdout(stream):
        take_steps()
    drawn = b""
    with os.fdopen(screen, "rb", buffering=0) as output, suppress(OSError):  # Linux's end of file.
        while part := output.read(4096):
            drawn += part
    before, _, after = drawn.decode().rpartition("loss 0.25")
    assert "━" in before and "1/4" in before and "4/4" in before
    assert SHOW_CURSOR in after and after.endswith(CLEAR_LINE)


def test_a_log_gets_the_first_and_the_last_step_as_lines(capsys, monkeypatch):
    monkeypatch.setattr("orchestrator.cli.terminal.PLAIN_LINE_SECONDS", 3600)
    take_steps()
    lines = [line.split("  ")[:2] for line in capsys.readouterr().out.splitlines()]
    assert lines == [["step 2/4", "loss 0.50"], ["step 4/4", "loss 0.25"]]


def test_a_warning_is_shown_once_and_its_text_stays_text(capsys):
    with showing():
        for _ in range(2):
            events.warn("[red]a\x1b[2J :smile:")
    assert capsys.readouterr().out == "warning: [red]a\\x1b[2J :smile:\n"
