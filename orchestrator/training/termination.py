"""SIGTERM is a scheduler's notice that the job is about to be killed."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def pausing_on_sigterm(pause: Callable[[], None]) -> Iterator[None]:
    """The first one lets the block end by itself, and then interrupts. A second interrupts at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    noticed = threading.Event()

    def notice(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        noticed.set()
        pause()

    before = signal.signal(signal.SIGTERM, notice)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        if noticed.is_set():  # Also over an error: the workers may have had the signal too.
            raise KeyboardInterrupt
