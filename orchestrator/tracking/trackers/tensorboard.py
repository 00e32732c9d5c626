"""TensorBoard's event files, in `tensorboard/` of each run or trial."""

import json
import shlex
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator import events
from orchestrator.config.tracking_section import TrackingSection
from orchestrator.tracking.feed import Feed, Scalars
from orchestrator.tracking.trackers.base import Log, Tracker

FLUSH_SECONDS = 5
COMPARED = ("validation/loss", "best/val_loss")


class TensorBoard(Tracker):
    name, most_open = "TensorBoard", 64

    @staticmethod
    def requirements(settings: TrackingSection) -> dict[str, str]:
        return {"tensorboardX": "Install raysft with its `train` extra."}

    @contextmanager
    def open(self, feed: Feed) -> Iterator[Log]:
        from tensorboardX import SummaryWriter
        from tensorboardX.summary import hparams

        events.say(f"TensorBoard: tensorboard --logdir {shlex.quote(str(self.folder))}")
        folder = feed.folder / "tensorboard"
        for earlier in folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        writer = SummaryWriter(str(folder), flush_secs=FLUSH_SECONDS)
        config = feed.config
        # Indented, so that Markdown shows it as it is.
        text = textwrap.indent(json.dumps(config, indent=2, ensure_ascii=False), "    ")
        writer.add_text("config", text, 0)
        simple = {
            key: value if isinstance(value, int | float | str) else json.dumps(value)
            for key, value in config.items()
        }
        # `add_hparams` would put these into a second run.
        for summary in hparams(simple, dict.fromkeys(COMPARED, 0)):
            writer.file_writer.add_summary(summary)

        def log(step: int, values: Scalars) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        with writer:
            yield log
