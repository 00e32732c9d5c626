"""What a command tells as it works. It emits events, and the terminal and the record listen.

Listeners belong to the current context, as in `contextvars`, so two commands in one program do not
hear each other. A new thread has none unless its work is wrapped in `bound`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from typing import Literal, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
Listener = Callable[[object], None]
Tone = Literal["plain", "strong", "faint", "caution", "bad", "error"]
Advance = Callable[[int, str], None]

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())
verbose = ContextVar("verbose", default=False)
"""Whether the user has asked for the libraries' own output."""


@dataclass(frozen=True)
class Said:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Warned:
    text: str


@dataclass(frozen=True)
class Progressed:
    """A task's first event has no status, and its last has `ended`."""

    label: str
    total: int
    done: int
    status: str | None = None
    ended: bool = False


class Warnings(list[str]):
    """A listener that keeps each warning once."""

    def __call__(self, event: object) -> None:
        if isinstance(event, Warned) and event.text not in self:
            self.append(event.text)


def emit(event: object) -> None:
    for listener in _listeners.get():
        listener(event)


def say(text: str, tone: Tone = "plain") -> None:
    emit(Said(text, tone))


def warn(text: str) -> None:
    emit(Warned(text))


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Gives `advance(done, status)`."""
    emit(Progressed(label, total, done))
    try:
        yield lambda done, status: emit(Progressed(label, total, done, status))
    finally:
        emit(Progressed(label, total, total, ended=True))


def listening(*listeners: Listener) -> AbstractContextManager[None]:
    """These hear the events within, as well as those who were listening before."""
    return setting(_listeners, (*_listeners.get(), *listeners))


@contextmanager
def gathering_warnings() -> Iterator[Warnings]:
    with listening(warnings := Warnings()):
        yield warnings


@contextmanager
def muted() -> Iterator[Warnings]:
    """Nobody outside hears the events within. Gives their warnings."""
    with setting(_listeners, ()), gathering_warnings() as warnings:
        yield warnings


def reworded(reword: Callable[[str], str]) -> AbstractContextManager[None]:
    """Those outside hear what is said or warned within as `reword` changes it."""
    outer = bound(emit)

    def pass_on(event: object) -> None:
        outer(
            replace(event, text=reword(event.text)) if isinstance(event, Said | Warned) else event
        )

    return setting(_listeners, (pass_on,))


def bound(work: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """`work` with those who listen now, from whichever thread it is called."""
    context = copy_context()
    return lambda *arguments, **options: context.copy().run(work, *arguments, **options)


@contextmanager
def setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
