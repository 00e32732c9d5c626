"""`--replace`: a run or a sweep takes the place of the one that has its name."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, WouldChange
from orchestrator.evaluation.judge import check_judge
from orchestrator.runs import replacing
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.output import lasting_output, run_location
from orchestrator.tracking import check_tracking
from orchestrator.training.attempt import new_attempt
from orchestrator.training.inputs import Checker
from orchestrator.tuning import checks
from orchestrator.tuning.finalists import check_ranking
from orchestrator.tuning.resuming import open_state
from orchestrator.tuning.space import Space
from orchestrator.tuning.sweep_state import SweepFolder
from orchestrator.tuning.trials import Trials

T = TypeVar("T")


def starting_over(work: Config | Space, run: Callable[[], T]) -> T:
    """What was interrupted under the same config goes on, since a new start would have its curve."""
    config = work.config if isinstance(work, Space) else work
    with events.muted():
        location = run_location(config.model_copy(update={"output": lasting_output(config)}))
    if not replacing.holds_run(location):
        return run()
    for place in (location, *(earlier := replacing.replaced_runs(location))):
        if key := replacing.key_that_reads(config, place):
            raise InputError(
                f"{key}: it names a part of {place}, which --replace would delete. "
                "Copy it elsewhere, or choose another name."
            )
    if earlier or replacing.is_under_way(location):
        with suppress(WouldChange):
            return run()
    # Nothing is moved for a config that cannot train.
    with events.muted(), tempfile.TemporaryDirectory() as empty:
        check_tracking(config)
        check_judge(config.blind_test.judge)
        _check_sweep(work, Path(empty)) if isinstance(work, Space) else _check_run(
            work, Path(empty)
        )
    replacing.set_aside(location, config.parallel.wait_minutes)
    return run()


def _check_run(config: Config, empty: Path) -> None:
    new_attempt(Checker().check(config, None, folder := RunFolder(empty)), folder)


def _check_sweep(space: Space, empty: Path) -> None:
    checks.refuse_secrets(space)
    state, _ = open_state(space, SweepFolder(empty))
    checked = checks.check_trials(state, Trials(state))
    checks.refuse_unlike_losses(space, checked)
    check_ranking(state.space.settings.rank_by, checked[0])
