"""The run's result, adapter/ or model/: writing it, checking it, and making it again.

The record holds each file's checksum. Any whole copy of a file mends the others: the result, the
best checkpoint, tokenizer/, and for a sweep those of its best trial.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from orchestrator import events
from orchestrator.errors import InputError
from orchestrator.files.atomic import copy_file, copy_folder, publish_folder, sync
from orchestrator.runs.checkpoints import damaged_files, read_state, weight_files, weights_in
from orchestrator.runs.damage import looks_damaged
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.parts import Best, Checksums
from orchestrator.runs.record import Record
from trainers.checkpoints.state import WEIGHTS_FOLDER, file_sizes
from trainers.storage.checksums import checksum, checksums_of

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
MODEL_FILES = ("*config.json", "model*.safetensors*", "*.py")
TOKENIZER_FILES = ("tokenizer*", "*vocab*", "merges*", "*_tokens*", "*.jinja", "*.model")
NO_COPY = ""
SaveTokenizer = Callable[[Path], object]


@dataclass
class Condition:
    """Of the result's files, by name."""

    edited: list[str] = field(default_factory=list)
    """Changed on purpose, as far as can be told."""
    lost: list[str] = field(default_factory=list)
    """Missing or damaged, with no whole copy anywhere."""

    @property
    def as_trained(self) -> bool:
        return not (self.edited or self.lost)


def result_of(folder: RunFolder, record: Record) -> Path:
    return folder.result(full=record.full)


def deliver(folder: RunFolder, record: Record, best: Best) -> None:
    """Makes a copy of that step's weights, with the tokenizer and template, the run's result."""
    draft, known = folder.staging / "result", record.checksums
    for source in (folder.checkpoint(best.step) / WEIGHTS_FOLDER, folder.tokenizer):
        copy_folder(source, draft)
    checksums = Checksums(
        weights=_Copies(folder, record).weights_of(best),
        tokenizer=(known.tokenizer if known else {}) or _checksums_in(folder.tokenizer),
    )
    publish_folder(draft, result_of(folder, record), folder.staging)
    record.deliver(best, checksums)


def is_as_delivered(folder: RunFolder, record: Record) -> bool:
    """Whether the result holds what the record says, and nothing else."""
    known = record.checksums
    return known is not None and _checksums_in(result_of(folder, record)) == known.files


def note_checksums(folder: RunFolder, record: Record) -> None:
    """Gives a record of the first release those of its checkpoint. It writes nothing."""
    if record.checksums is None and (delivered := _Copies(folder, record).delivered()):
        record.deliver(*delivered)


def restore_result(
    folder: RunFolder, record: Record, save_tokenizer: SaveTokenizer | None = None
) -> Condition:
    """Makes again what is missing or damaged, and says what is left. Edited files stay as they are.

    `record` gets the `best` and `checksums` of what is on disk. `save_tokenizer` fills a folder from
    the base, for when the run has no copy left.
    """
    copies = _Copies(folder, record)
    if (delivered := copies.delivered()) is None:
        return Condition()
    record.deliver(*delivered)
    result, (_, checksums) = result_of(folder, record), delivered
    with ExitStack() as stack:
        remade = save_tokenizer and not copies.has_all(checksums.tokenizer)
        if save_tokenizer and remade:
            save_tokenizer(spare := Path(stack.enter_context(tempfile.TemporaryDirectory())))
            copies.spares.append(spare)
            checksums.tokenizer = _checksums_in(spare)
        condition, repairs = copies.repairs(checksums)
        if repairs:
            stack.enter_context(folder.locked())
            _repair(folder, repairs)
            if remade:
                folder.write_record(record)
    if condition.as_trained and record.status != "running":
        _unlink(result, checksums.files, copies.places())
    return condition


def usable_result(
    folder: RunFolder, record: Record, save_tokenizer: SaveTokenizer | None = None
) -> Condition:
    """As `restore_result`, but it refuses a result that is lost, and warns of one that is edited."""
    condition = restore_result(folder, record, save_tokenizer)
    result = result_of(folder, record)
    if condition.lost:
        raise InputError(
            f"{result / condition.lost[0]} is missing or damaged, and the run has no whole copy to "
            "make it from. Put it back from a backup, or train again with name=ANOTHER."
        )
    if condition.edited and record.checksums:
        remedy = "If nobody edited it, it is damaged: no checkpoint is left to compare it with."
        if _Copies(folder, record).has_all(record.checksums.weights):
            remedy = "Move it away, and the trained one is made again."
        events.warn(
            f"{result} has been changed since training ({', '.join(condition.edited)}). It is used "
            f"as it is, and the run's loss and scores are not its own. {remedy}"
        )
    return condition


def _checksums_in(folder: Path) -> dict[str, str]:
    return checksums_of(folder, file_sizes(folder))


def _repair(folder: RunFolder, repairs: dict[Path, Path]) -> None:
    """`repairs` gives each file's source."""
    made = {target.relative_to(folder.path).parts[0] for target in repairs}
    try:
        for target, source in repairs.items():
            if target.exists():
                events.warn(f"{target} is damaged. It is now {folder.set_aside(target)}.")
            sync(copy_file(source, target))
    except OSError as error:
        raise InputError(f"{target} cannot be made again ({error.strerror}).") from None
    for name in sorted(made):
        events.warn(f"{folder.path / name} was not whole, and has been rebuilt.")


def _unlink(result: Path, files: dict[str, str], places: Iterator[Path]) -> None:
    """Results used to be hard links, through which an edit spoils the checkpoint too."""
    with suppress(OSError):  # A run that is read-only cannot be edited either.
        if shared := [name for name in files if (result / name).stat().st_nlink > 1]:
            others = [place for place in places if place != result]
            for name in shared:
                if any((p / name).exists() and (p / name).samefile(result / name) for p in others):
                    copy_file(result / name, result / name)


class _Copies:
    """Reads each file at most once, and no spare copy unless it is needed."""

    def __init__(self, folder: RunFolder, record: Record) -> None:
        self._folder, self._record, self._result = folder, record, result_of(folder, record)
        self._checksum = cache(lambda path: checksum(path) if path.is_file() else None)
        self.spares: list[Path] = []

    @cached_property
    def _homes(self) -> list[RunFolder]:
        """The run, and of a sweep the trials that it may be a copy of."""
        homes = [self._folder]
        for trial in map(RunFolder, sorted(self._folder.path.glob("trials/*"))):
            with suppress(InputError):
                if (theirs := trial.read_record()) and theirs.best == self._record.best:
                    homes.append(trial)
        return homes

    def places(self, best: Best | None = None) -> Iterator[Path]:
        step = best.step if best else self._record.best_step
        for home in self._homes:
            yield home.checkpoint(step) / WEIGHTS_FOLDER
            yield home.tokenizer
            yield result_of(home, self._record)
        yield from self.spares

    def find(self, name: str, wanted: str, best: Best | None = None) -> Path | None:
        paths = (place / name for place in self.places(best))
        return next((path for path in paths if self._checksum(path) == wanted), None)

    def has_all(self, files: dict[str, str], best: Best | None = None) -> bool:
        return all(self.find(name, wanted, best) for name, wanted in files.items())

    def delivered(self) -> tuple[Best, Checksums] | None:
        """The record's `best` and `checksums`; or the newest checkpoint's, which a kill left ahead."""
        record = self._record
        best, known = record.best, record.checksums or Checksums(weights={}, tokenizer={})
        weights = (known.weights or self.weights_of(best)) if best else {}
        steps = self._folder.checkpoint_steps() if record.status != "finished" else []
        if steps and (state := read_state(self._folder, steps[-1])):
            newest = Best.of(state.progress)
            if not best or (newest.step > best.step and not self._in_result(weights)):
                newer = self.weights_of(newest)
                if not best or self.has_all(newer, newest):
                    best, weights = newest, newer
        if not best:
            return None
        tokenizer = known.tokenizer or self._tokenizer_as_found()
        return best, known.model_copy(update={"weights": weights, "tokenizer": tokenizer})

    def _in_result(self, files: dict[str, str]) -> bool:
        return all(self._checksum(self._result / name) == wanted for name, wanted in files.items())

    def weights_of(self, best: Best) -> dict[str, str]:
        """From its checkpoint. Where that has no checksums, from the copies that look whole."""
        for home in self._homes:
            if (state := read_state(home, best.step)) is None:
                continue
            if state.checksums:
                return weights_in(state.checksums)
            spoilt = weights_in(dict.fromkeys(damaged_files(home, state, weight_files(state))))
            place = home.checkpoint(best.step) / WEIGHTS_FOLDER
            return {
                name: self._as_found(name, place, spoilt=name in spoilt, best=best)
                for name in weights_in(state.file_sizes)
            }
        found = list(ADAPTER_FILES)
        if self._record.full:
            found = _matching(self._result, MODEL_FILES) or ["config.json"]
        results = [result_of(home, self._record) for home in reversed(self._homes)]
        trusted = results if best == self._record.best else []
        return {name: self._first_whole(name, trusted) for name in found}

    def _as_found(self, name: str, place: Path, *, spoilt: bool, best: Best) -> str:
        stored, own = place / name, self._result / name
        rival = best == self._record.best and own.is_file()
        rival = rival and self._checksum(own) != self._checksum(stored)
        # Of two copies that differ by no edit, the one with fewer zeros is whole.
        if rival and (spoilt or (looks_damaged(own, stored) and _zeros(stored) > _zeros(own))):
            return self._first_whole(name, [self._result])
        return NO_COPY if spoilt else self._checksum(stored) or NO_COPY

    def _tokenizer_as_found(self) -> dict[str, str]:
        own = [home.tokenizer for home in self._homes]
        names = {"tokenizer_config.json", *(name for place in own for name in file_sizes(place))}
        names.update(_matching(self._result, TOKENIZER_FILES))
        return {name: self._first_whole(name, [*own, self._result]) for name in sorted(names)}

    def _first_whole(self, name: str, places: list[Path]) -> str:
        paths = (place / name for place in places)
        whole = next((path for path in paths if path.is_file() and not looks_damaged(path)), None)
        return (whole and self._checksum(whole)) or NO_COPY

    def repairs(self, checksums: Checksums) -> tuple[Condition, dict[Path, Path]]:
        """What cannot be mended, and the source of each file that can."""
        condition, repairs = Condition(), {}
        files = checksums.files
        found = checksums_of(self._result, files)
        for name in (name for name in files if found.get(name) != files[name]):
            source, target = self.find(name, files[name]), self._result / name
            if name in found and not looks_damaged(target, source, changed=True):
                condition.edited.append(name)
            elif source:
                repairs[target] = source
            else:
                condition.lost.append(name)
        if condition.lost:  # Half a result would pass for one.
            repairs = {}
        for name, wanted in checksums.tokenizer.items():
            target = self._folder.tokenizer / name
            if self._checksum(target) != wanted and (source := self.find(name, wanted)):
                repairs[target] = source
        return condition, repairs


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    return sorted({path.name for p in patterns for path in folder.glob(p)})


def _zeros(path: Path) -> int:
    with path.open("rb") as file:
        return sum(block.count(0) for block in iter(lambda: file.read(2**24), b""))
