"""Standard output and error that cannot fail the work that they report on."""

import errno
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# The reader has left, or the terminal has hung up.
NOBODY_READS = (errno.EPIPE, errno.ECONNRESET, errno.EIO)


class Forgiving:
    """Stands for a stream. Once that is closed, broken or full, what is written goes nowhere."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.on_loss: Callable[[], object] = lambda: None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> "Forgiving":
        return Forgiving(self._stream.buffer)

    def write(self, text: Any) -> int:
        try:
            self._stream.write(text)
        except UnicodeEncodeError:
            encoding = self._stream.encoding
            self.write(text.encode(encoding, "backslashreplace").decode(encoding))
        except (OSError, ValueError) as error:
            self._give_up(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except (OSError, ValueError) as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        # On the descriptor, so that child processes and Python's last flush succeed too.
        with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), descriptor := self._stream.fileno())
            if descriptor == 1 and isinstance(error, OSError) and error.errno not in NOBODY_READS:
                warning = f"warning: the output cannot be written ({error.strerror}).\n"
                os.write(2, warning.encode())
        self.on_loss()


def forgive_standard_streams() -> None:
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # It was closed, and the next file to be opened would take its place and its output.
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))
    for name in ("stdout", "stderr"):
        if not isinstance(stream := getattr(sys, name), Forgiving):
            setattr(sys, name, Forgiving(stream))
