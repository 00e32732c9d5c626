"""What Ray Tune runs for each trial. A trial is an ordinary run, which pauses at each rung."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import tune

from orchestrator import events
from orchestrator.errors import InputError, RunFailed, first_line
from orchestrator.runs.endings import explain_error
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.sweep import Trial
from orchestrator.training.retries import Retries
from orchestrator.tuning.lending import BorrowedPool, Lender
from orchestrator.tuning.link import Disconnected, Driver, Link
from orchestrator.tuning.trials import Turn

METRIC = "val_loss"
WORST_LOSS = 1e30  # Infinity would make ASHA's percentiles NaN, and then it prunes nothing.
ENDED_AT_A_RUNG = ("pruned", "completed", "early_stopped")


class TrialRun(tune.Trainable):
    """Its config is the swept values, by dotted key. One iteration takes the run to its next rung."""

    def setup(
        self,
        config: dict[str, Any],
        driver: Driver,
        sweep_folder: Path,
        retries: int,
        reduction: int,
        import_path: list[str],
    ) -> None:
        self._driver, self._sweep_folder = driver, sweep_folder
        self._retries, self._reduction = retries, reduction
        # A model that brings its own code has a config whose class only the driver's path finds.
        sys.path += [entry for entry in import_path if entry not in sys.path]

    def step(self) -> dict[str, Any]:
        rung = self.iteration
        try:
            with self._driver.ask(Lender.look_up, self.trial_id) as link:
                trial: Trial = link.receive()
            self._advance(trial, rung)
        except Disconnected:
            raise RunFailed("The sweep has stopped.") from None
        reached = rung < len(trial.rung_losses)
        # One that diverged beyond this rung took a place in the next, and must again in a replay.
        ended_here = trial.status in ENDED_AT_A_RUNG and rung == len(trial.rung_losses) - 1
        return {
            METRIC: trial.rung_losses[rung] if reached else WORST_LOSS,
            "step": trial.steps,
            "budget": self._reduction**rung,
            "rung_losses": trial.rung_losses,
            "status": trial.status,
            "error": trial.error,
            "done": ended_here or not reached,
        }

    def _advance(self, trial: Trial, rung: int) -> None:
        """Returns when the trial has ended or has its loss at that rung, which it may have already."""
        folder = RunFolder(self._sweep_folder / trial.folder)

        def reach() -> None:
            while not trial.finished and len(trial.rung_losses) <= rung:
                with self._driver.ask(Lender.lend, self.trial_id, self.config, rung) as link:
                    turn: Turn = link.receive()
                    self._train(trial, turn, link)
                _note_end_of_turn(trial, folder, turn.until)

        def on_retry(error: Exception, _pause: float) -> None:
            self._tell(
                events.Said(f"Trial {trial.number} will be tried again. {first_line(error)}")
            )

        try:
            Retries(self._retries).run(reach, on_retry, folder.last_saved_step, _cause)
        except (RunFailed, InputError) as error:
            trial.status = "diverged" if trial.status == "diverged" else "failed"
            trial.error, _ = explain_error(_cause(error))

    def _train(self, trial: Trial, turn: Turn, link: Link) -> None:
        if (attempt := turn.attempt) is None:
            return
        pool = BorrowedPool(link, *link.receive())
        base_validation, attempt.others_shortfalls = link.receive()
        attempt.job = replace(attempt.job, base_validation=base_validation)
        attempt.record.follow_warnings(turn.warnings)
        try:
            with attempt.folder.locked(), events.listening(turn.warnings):
                attempt.run(pool, turn.until, restarts=False)
        finally:
            if attempt.record.ending == "diverged":
                trial.status = "diverged"
        for warning in turn.warnings:
            self._tell(events.Warned(warning))

    def _tell(self, event: object) -> None:
        with self._driver.ask(Lender.tell, event):
            pass

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The run folder holds the checkpoint. Tune itself keeps the iteration."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        """The run resumes from its folder."""


def _note_end_of_turn(trial: Trial, folder: RunFolder, until: int) -> None:
    """The run may also have paused before the rung, to leave a node that is being drained."""
    record = folder.read_record()
    assert record is not None
    finished, trial.steps = record.status == "finished", record.last_step
    trial.status = record.ending if finished and record.ending else "paused"
    if finished or trial.steps >= until:
        curve = [line for line in folder.read_metrics() if 0 < line["step"] <= until]
        trial.rung_losses.append(min(line["val_loss"] for line in curve if "val_loss" in line))


def _cause(error: Exception) -> Exception:
    """An attempt words its failure anew, and keeps the fault as its cause."""
    return error.__cause__ if isinstance(error.__cause__, Exception) else error
