"""The log-probabilities under the weights that training starts from, so that no second model is held."""

import json
import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from trainers.batching.order import shuffled
from trainers.batching.tokens import TokenFile
from trainers.events import Notice, Referenced, Report
from trainers.job import TrainJob
from trainers.objectives.base import Predictions
from trainers.stepper import Stepper, Tally

WINDOW = 1024
"""Rows are reported this many at a time, so that an interruption loses few."""
SPLITS = ("train", "validation")
Known = dict[str, np.ndarray]
"""By split, each sequence's. NaN where it is not known."""


class Reference:
    """Keeps the last job's, since a sweep's trials all have the same."""

    def __init__(self) -> None:
        self._key: object = None
        self._known: Known = {}

    def provide(self, jobs: Sequence[TrainJob], stepper: Stepper, report: Report) -> None:
        """Before any member is restored. Each is told what its own folder lacks."""
        first = jobs[0]
        paths = dict(zip(SPLITS, (first.train_tokens, first.validation_tokens), strict=True))
        files = {split: TokenFile(path) for split, path in paths.items()}
        # A shared disk may not show every node the same lines yet.
        stored = stepper.ranks.gather(
            [_read(job, files) for job in jobs] if stepper.ranks.rank == 0 else []
        )[0]
        key = first.reference_key, repr(first.engine)
        earlier = [self._known] if key == self._key else []
        self._key, self._known = key, {}
        for split, file in files.items():
            self._known[split] = np.fmax.reduce([own[split] for own in (*stored, *earlier)])
            rows = _trained_rows(jobs, file) if split == "train" else np.arange(file.rows)
            self._complete(split, file, rows, [own[split] for own in stored], stepper, report)
        stepper.objective.reference = {paths[split]: self._known[split] for split in SPLITS}

    def _complete(
        self,
        split: str,
        file: TokenFile,
        rows: np.ndarray,
        stored: list[np.ndarray],
        stepper: Stepper,
        report: Report,
    ) -> None:
        known, firsts = self._known[split], np.flatnonzero(file.starts_row)
        if lacking := np.isnan(known[firsts[rows]]).sum():
            report(Notice(f"Scoring {lacking:,} {split} pairs with the reference model, once."))
        for start in range(0, len(rows), WINDOW):
            window = rows[start : start + WINDOW]
            if unknown := window[np.isnan(known[firsts[window]])].tolist():
                known[file.sequences_in(unknown)] = _log_probs(stepper, file, unknown)
            indices = np.array(file.sequences_in(window))
            for member, own in enumerate(stored):
                if new := indices[np.isnan(own[indices])].tolist():
                    report(Referenced(split, new, known[new].tolist(), member=member))


def _trained_rows(jobs: Sequence[TrainJob], file: TokenFile) -> np.ndarray:
    """A run of less than an epoch meets only these."""
    steps = max(min(job.steps, job.until_step or job.steps) for job in jobs)
    return shuffled(file.rows, jobs[0].seed, 0)[: steps * jobs[0].global_batch]


class _SequenceTally(Tally):
    def __init__(self, stepper: Stepper, indices: list[int]) -> None:
        super().__init__(stepper.objective, 1, len(indices), stepper.ranks.device)
        self._places = {index: place for place, index in enumerate(indices)}

    def add(self, predictions: Predictions) -> torch.Tensor:
        if places := [self._places[index] for index in predictions.micro_batch.indices]:
            self.row_losses[0, places] = predictions.by_sequence()
        return self.sums[0].float()


@torch.no_grad()
def _log_probs(stepper: Stepper, file: TokenFile, rows: list[int]) -> np.ndarray:
    tally = _SequenceTally(stepper, file.sequences_in(rows))
    stepper.score([0], file, rows, tally)
    stepper.ranks.sum_over_batch(tally.totals)
    return tally.row_losses[0].cpu().numpy()


def _read(job: TrainJob, files: dict[str, TokenFile]) -> Known:
    known = {split: np.full(len(file.lengths), np.nan) for split, file in files.items()}
    for line in job.reference.read_bytes().splitlines() if job.reference else ():
        with suppress(ValueError, LookupError, TypeError):  # What is damaged is computed again.
            checksum, _, text = line.partition(b" ")
            if (
                int(checksum) == zlib.crc32(text)
                and (part := json.loads(text))["key"] == job.reference_key
            ):
                known[part["split"]][part["sequences"]] = part["log_probs"]
    return known
