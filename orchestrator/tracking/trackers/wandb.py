"""Weights & Biases. Its files go into `wandb/` of each run or trial.

Offline, W&B cannot add to a run, so the earlier folder gives way to a whole new one. Online, it resumes
the run by its id and passes over the steps that the server has.
"""

import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.tracking_section import DEFAULT_PROJECT, TrackingSection
from orchestrator.tracking.feed import Feed, Scalars
from orchestrator.tracking.trackers.base import Log, Tracker

FOLDER, START_SECONDS = "wandb", 15
# These would describe this process and its machine, and a git remote may hold a password.
QUIET = {
    "console": "off", "silent": True, "disable_git": True, "save_code": False, "symlink": False,
    "x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False,
}  # fmt: skip


class WeightsAndBiases(Tracker):
    name, most_open = "W&B", 16

    @staticmethod
    def requirements(settings: TrackingSection) -> dict[str, str]:
        return {"wandb": "Install raysft with its `wandb` extra."}

    @staticmethod
    def fallback(settings: TrackingSection) -> TrackingSection | None:
        offline = settings.model_copy(update={"wandb": "offline"})
        return offline if settings.wandb == "online" else None

    def __init__(self, settings: TrackingSection, folder: Path) -> None:
        super().__init__(settings, folder)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        # Whoever has told W&B to keep to this machine has meant it for every program.
        kept_here = os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled")
        self._online = settings.wandb == "online" and not kept_here

    @contextmanager
    def open(self, feed: Feed) -> Iterator[Log]:
        try:
            run = self._start(feed)
        except Exception as error:
            if not self._online:
                raise
            import wandb

            wandb.teardown()  # Its service would keep the id of the run that did not start.
            self._online = False
            events.warn(f"W&B {_explain(error)}. The curves are kept offline, for `wandb sync`.")
            run = self._start(feed)
        events.say(f"W&B: {self._where(run, feed)}")
        first = run.step

        def log(step: int, values: Scalars) -> None:
            if step >= first:
                run.log(values, step=step)

        yield log
        run.summary.update(feed.summary()[1])  # Its step may be one that the server has closed.
        run.finish(exit_code=int(feed.record.status in ("failed", "running", "interrupted")))

    def _start(self, feed: Feed) -> Any:
        import wandb

        shutil.rmtree(feed.folder / FOLDER, ignore_errors=True)
        return wandb.init(
            mode="online" if self._online else "offline",
            dir=feed.folder,
            project=self.settings.chosen_project
            or os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
            entity=self.settings.workspace,
            name=feed.name,
            group=feed.group,
            id=feed.id,
            resume="allow" if self._online else None,
            config=feed.config,
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(init_timeout=START_SECONDS, **QUIET),
        )

    def _where(self, run: Any, feed: Feed) -> str:
        """One line for all trials of a sweep."""
        if self._online:
            return str(run.project_url if feed.group else run.url)
        folder = shlex.quote(str(self.folder))
        return f"wandb sync {folder}{'/trials/*' if feed.group else ''}/{FOLDER}/offline-run-*"


def _explain(error: Exception) -> str:
    """Not in its own words, which may repeat the key."""
    from wandb.errors import AuthenticationError, UsageError

    if isinstance(error, AuthenticationError | UsageError):
        return "has no key that it accepts, or refuses the project: check WANDB_API_KEY, or use `wandb login`"
    return "does not answer, or refused the run: check WANDB_BASE_URL and tracking.workspace"
