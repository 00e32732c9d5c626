"""`--replace`: a run or a sweep takes the place of the one that has its name."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, WouldChange
from orchestrator.evaluation.judge import check_judge
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.output import lasting_output, run_location
from orchestrator.runs.replacing import holds_run, replaced_runs, set_aside
from orchestrator.tracking import check_tracking
from orchestrator.training.inputs import Checker

T = TypeVar("T")


def starting_over(config: Config, run: Callable[[], T]) -> T:
    """The same command again goes on with a replacement that was interrupted, like any other."""
    with events.muted():
        location = run_location(config.model_copy(update={"output": lasting_output(config)}))
    if not holds_run(location):
        return run()
    _refuse_own_files(config, str(location))
    if replaced_runs(location):
        with suppress(WouldChange):
            return run()
    # Nothing is moved for a config that cannot train.
    with events.muted(), tempfile.TemporaryDirectory() as empty:
        check_tracking(config)
        check_judge(config.blind_test.judge)
        Checker().check(config, None, RunFolder(Path(empty)))
    set_aside(location, config.parallel.wait_minutes)
    return run()


def _refuse_own_files(config: Config, location: str) -> None:
    def resolved(place: str) -> str:
        return str(Path(place).resolve()) if place.startswith("/") else place

    for key, text in _texts(config.model_dump(mode="json", exclude={"env", "output"}), ""):
        if f"{resolved(text)}/".startswith(
            (f"{resolved(location)}/", f"{resolved(location)}.replaced")
        ):
            raise InputError(
                f"{key}: {text} belongs to the run that --replace would delete. "
                "Copy it elsewhere, or choose another name."
            )


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value.replace("\0", "")
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner, key)
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _texts(inner, f"{key}.{name}".lstrip("."))
