"""A checkpoint's state.json. The driver reads it too, so this needs no torch.

Batch order, learning rate and random state are functions of the seed and the step, so those two
are the data position, the schedule's state and the random state.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainers.schedule import Progress
from trainers.storage.checksums import checksums_of

FORMAT = 2
STATE_FILE, WEIGHTS_FOLDER, OPTIMIZER_FOLDER = "state.json", "weights", "optimizer"


class NewerCheckpoint(Exception):
    pass


@dataclass(frozen=True)
class CheckpointState:
    progress: Progress
    seed: int
    loss_scale: float
    file_sizes: dict[str, int] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    """Each file's SHA-256. Format 1 has none."""
    format: int = FORMAT

    def seal(self, folder: Path, known: Mapping[str, str]) -> "CheckpointState":
        """Writes the state of all that the folder holds. Only files that are not `known` are read."""
        sizes = {name: size for name, size in file_sizes(folder).items() if name != STATE_FILE}
        checksums = {**known, **checksums_of(folder, sizes.keys() - known.keys())}
        state = replace(self, file_sizes=sizes, checksums=checksums)
        fields = state._stored()
        text = json.dumps({**fields, "sha256": _digest(fields)}, indent=2, sort_keys=True)
        (folder / STATE_FILE).write_text(text)
        return state

    @classmethod
    def read(cls, folder: Path) -> "CheckpointState":
        """Raises ValueError if it is damaged."""
        try:
            fields = dict(json.loads((folder / STATE_FILE).read_text()))
            if fields["format"] > FORMAT:
                raise NewerCheckpoint
            if fields["format"] != 1 and fields.pop("sha256") != _digest(fields):
                raise ValueError(f"{folder / STATE_FILE} does not match its checksum")
            return cls._from_stored(fields)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{folder / STATE_FILE} is not a checkpoint's state") from error

    # The keys below are the file's format. They stay as they are when a field is renamed.

    def _stored(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "progress": {
                "step": self.progress.step,
                "best_step": self.progress.best_step,
                "best_val_loss": self.progress.best_val_loss,
                "validations_since_best": self.progress.validations_since_best,
            },
            "seed": self.seed,
            "loss_scale": self.loss_scale,
            "file_sizes": self.file_sizes,
            "checksums": self.checksums,
        }

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> "CheckpointState":
        progress = stored["progress"]
        return cls(
            format=stored["format"],
            progress=Progress(
                step=progress["step"],
                best_step=progress["best_step"],
                best_val_loss=progress["best_val_loss"],
                validations_since_best=progress["validations_since_best"],
            ),
            seed=stored["seed"],
            loss_scale=stored["loss_scale"],
            file_sizes=stored["file_sizes"],
            checksums=stored.get("checksums", {}),
        )


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def file_sizes(folder: Path) -> dict[str, int]:
    return {
        path.relative_to(folder).as_posix(): path.stat().st_size
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
