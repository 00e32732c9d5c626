"""A checkpoint's state.json. The driver reads it too, so this needs no torch.

Batch order, learning rate and random state are functions of the seed and the step, so those two
are the data position, the schedule's state and the random state.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from trainers.schedule import Progress

FORMAT = 1
STATE_FILE, WEIGHTS_FOLDER, OPTIMIZER_FOLDER = "state.json", "weights", "optimizer"


@dataclass(frozen=True)
class CheckpointState:
    progress: Progress
    seed: int
    loss_scale: float
    file_sizes: dict[str, int]
    format: int = FORMAT

    def write(self, folder: Path) -> None:
        (folder / STATE_FILE).write_text(json.dumps(asdict(self), indent=2))

    @classmethod
    def read(cls, folder: Path) -> "CheckpointState":
        fields = json.loads((folder / STATE_FILE).read_text())
        return cls(**{**fields, "progress": Progress(**fields["progress"])})


def file_sizes(folder: Path) -> dict[str, int]:
    return {
        path.relative_to(folder).as_posix(): path.stat().st_size
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
