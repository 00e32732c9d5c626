"""TensorBoard's event files, in `tensorboard/` of each run or trial."""

import json
import shlex
import textwrap

from orchestrator import events
from orchestrator.config.tracking_section import TrackingSection
from orchestrator.tracking.feed import Feed, Scalars
from orchestrator.tracking.trackers.base import Tracker

FLUSH_SECONDS = 5
COMPARED = ("validation/loss", "best/val_loss")


class TensorBoard(Tracker):
    name, most_open = "TensorBoard", 64

    @staticmethod
    def requirements(settings: TrackingSection) -> dict[str, str]:
        return {"tensorboardX": "Install raysft with its `train` extra."}

    def open(self, feed: Feed) -> "_Run":
        events.say(f"TensorBoard: tensorboard --logdir {shlex.quote(str(self.folder))}")
        return _Run(feed)


class _Run:
    def __init__(self, feed: Feed) -> None:
        from tensorboardX import SummaryWriter
        from tensorboardX.summary import hparams

        folder = feed.folder / "tensorboard"
        for earlier in folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        self._writer = SummaryWriter(str(folder), flush_secs=FLUSH_SECONDS)
        config = feed.config
        # Indented, so that Markdown shows it as it is.
        text = textwrap.indent(json.dumps(config, indent=2, ensure_ascii=False), "    ")
        self._writer.add_text("config", text, 0)
        simple = {
            key: value if isinstance(value, int | float | str) else json.dumps(value)
            for key, value in config.items()
        }
        # `add_hparams` would put these into a second run.
        for summary in hparams(simple, dict.fromkeys(COMPARED, 0)):
            self._writer.file_writer.add_summary(summary)

    def log(self, step: int, values: Scalars) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()
