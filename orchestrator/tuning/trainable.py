"""What Ray Tune runs for each trial. A trial is an ordinary run, which pauses at each rung."""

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
from orchestrator.tuning.policy import Order
from orchestrator.tuning.racing import WORST_LOSS
from orchestrator.tuning.scores import score_at
from orchestrator.tuning.trials import Turn

METRIC = "val_loss"


class TrialRun(tune.Trainable):
    """Its config is the swept values, by dotted key. One iteration takes the run to its next rung."""

    def setup(
        self, config: dict[str, Any], driver: Driver, sweep_folder: Path, retries: int
    ) -> None:
        self._driver, self._sweep_folder, self._retries = driver, sweep_folder, retries

    def step(self) -> dict[str, Any]:
        try:
            with self._driver.ask(Lender.look_up, self.trial_id) as link:
                trial, order = link.receive()
            step, loss = self._advance(trial, order)
        except Disconnected:
            raise RunFailed("The sweep has stopped.") from None
        state = {"status": trial.status, "error": trial.error, "done": trial.finished}
        return {METRIC: loss, "step": step, "rung": order.rung, **state}

    def _advance(self, trial: Trial, order: Order) -> tuple[int, float]:
        """Gives the step of the rung, or of the trial's end if that came first, and the loss there."""
        folder = RunFolder(self._sweep_folder / trial.folder)

        def reach() -> tuple[int, float]:
            while True:  # It may also pause before the rung, to leave a node that is being drained.
                with self._driver.ask(Lender.lend, self.trial_id, self.config, order) as link:
                    turn: Turn = link.receive()
                    self._train(trial, turn, link)
                record = folder.read_record()
                assert record is not None
                trial.steps, step = record.last_step, min(turn.until, record.last_step)
                score = score_at(folder, step, by_ranking=turn.by_ranking)
                if record.status == "finished" and record.ending and step == trial.steps:
                    trial.status = record.ending
                    return step, score.loss
                if step == turn.until and len(score.rows) >= turn.rows:
                    trial.status = "paused"
                    return step, score.loss

        def on_retry(error: Exception, _pause: float) -> None:
            self._tell(
                events.Said(f"Trial {trial.number} will be tried again. {first_line(error)}")
            )

        try:
            return Retries(self._retries).run(reach, on_retry, folder.last_saved_step, _cause)
        except (RunFailed, InputError) as error:
            trial.status = "diverged" if trial.status == "diverged" else "failed"
            trial.error, _ = explain_error(_cause(error))
            return trial.steps, WORST_LOSS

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


def _cause(error: Exception) -> Exception:
    """An attempt words its failure anew, and keeps the fault as its cause."""
    return error.__cause__ if isinstance(error.__cause__, Exception) else error
