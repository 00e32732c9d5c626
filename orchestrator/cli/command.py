"""What every command runs within, whether the command line or a program has called it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

from orchestrator import events
from orchestrator.cli.terminal import Terminal, showing
from orchestrator.pool.parallel_tokenization import tokenizing_on_ray


@contextmanager
def running(
    *views: Callable[[Terminal], events.Listener], verbose: bool = False, as_json: bool = False
) -> Iterator[Terminal]:
    """Import the workflow within it, once the libraries have been quieted. Print JSON after it."""
    from orchestrator.cli.display.training import RunView

    with (
        showing(RunView, *views, verbose=verbose, to_stderr=as_json) as terminal,
        tokenizing_on_ray(),
        _stdout_reserved() if as_json else nullcontext(),
    ):
        yield terminal


@contextmanager
def _stdout_reserved() -> Iterator[None]:
    """What Ray, a user's code or its child processes print within goes to stderr."""
    stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
