"""SwanLab's runs. Its files go into `swanlab/` of each run or trial.

Offline, SwanLab cannot add to a run, so the earlier folder gives way to a whole new one. Online, it
resumes the run by its id and passes over the steps that the server has.
"""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.tracking_section import TrackingSection
from orchestrator.errors import first_line
from orchestrator.tracking.feed import Feed
from orchestrator.tracking.trackers.base import Log, Tracker

FOLDER = "swanlab"
ITS_LOGGER = "swanlab.internal"
# It tries again after any other status.
REFUSED_UPLOAD = re.compile(r"\[HTTP\] .* -> (?!408|429)(4\d\d) ")
# These would describe this process and its machine, and a git remote may hold a password.
PROBES = ("hardware", "runtime", "requirements", "conda", "git", "swanlab", "monitor")
KEPT_OFFLINE = "The curves are kept offline, for `swanlab sync`."


class SwanLab(Tracker):
    name = "SwanLab"

    @staticmethod
    def requirements(settings: TrackingSection) -> dict[str, str]:
        needed = {"swanlab": "Install raysft with its `swanlab` extra."}
        if settings.swanlab == "local":
            needed["swanboard"] = "docs/tracking.md says how to install it; or choose `offline`."
        return needed

    @staticmethod
    def fallback(settings: TrackingSection) -> TrackingSection | None:
        offline = settings.model_copy(update={"swanlab": "offline"})
        return offline if settings.swanlab == "online" else None

    def __init__(self, settings: TrackingSection, folder: Path) -> None:
        super().__init__(settings, folder)
        os.environ.pop("SWANLAB_DEBUG", None)  # It writes the key into SwanLab's own log.
        import swanlab

        self._swanlab = swanlab
        self._mode = settings.swanlab
        if self._mode == "local":
            shutil.rmtree(folder / FOLDER, ignore_errors=True)
        self._key = self._own_settings().api_key
        self._uploading = False
        logging.getLogger(ITS_LOGGER).addFilter(events.bound(self._overhear))
        if self._mode == "online" and not self._key:
            self._go_offline("has no key: set SWANLAB_API_KEY, or use `swanlab login`")

    def _overhear(self, entry: logging.LogRecord) -> bool:
        """Its log lies in the run folder, and is the only sign of an upload that it gave up on."""
        entry.msg, entry.args = self._without_key(entry.getMessage()), ()
        if self._uploading and (refusal := REFUSED_UPLOAD.search(entry.msg)):
            events.warn(
                f"SwanLab's server refused an upload (HTTP {refusal[1]}), so its curves may have "
                "gaps. `swanlab sync` sends them again."
            )
        return True

    def _without_key(self, text: str) -> str:
        """A server may repeat what it was sent."""
        return text.replace(self._key, "<key>") if self._key else text

    def takes_now(self, feed: Feed) -> bool:
        """The local dashboard would list a trial again for each time that it was opened."""
        return not (self._mode == "local" and feed.group)

    def _own_settings(self) -> Any:
        """With a host, SwanLab takes a stored key only if that was given for the same host."""
        return self._swanlab.Settings(
            **({"api_host": self.settings.host} if self.settings.host else {}),
            interactive=False,
            probe=self._swanlab.Settings.Probe(**dict.fromkeys(PROBES, False)),
            terminal=self._swanlab.Settings.Terminal(proxy_type="none"),
        )

    def _go_offline(self, reason: str) -> None:
        self._mode = "offline"
        events.warn(f"SwanLab {reason}. {KEPT_OFFLINE}")

    @contextmanager
    def open(self, feed: Feed) -> Iterator[Log]:
        self._uploading = False
        try:
            run = self._start(feed)
        except Exception as error:
            if self._mode != "online":
                raise
            self._go_offline(self._explain(error))
            run = self._start(feed)
        if run.mode != self._mode:
            self._go_offline(f"does not answer at {self._own_settings().api_host}")
        events.say(f"SwanLab: {self._where(run, feed)}")
        self._uploading = self._mode == "online"
        yield lambda step, values: run.log(values, step=step)
        if (status := feed.record.status) == "failed":
            run.finish("crashed", feed.error)
        else:
            run.finish("aborted" if status in ("running", "interrupted") else "success")

    def _explain(self, error: Exception) -> str:
        from swanlab.exceptions import AuthenticationError

        if isinstance(error, AuthenticationError):
            return "refused the login: check the key and tracking.host"
        return f"refused the run ({first_line(Exception(self._without_key(str(error))))})"

    def _start(self, feed: Feed) -> Any:
        log_dir = (self.folder if self._mode == "local" else feed.folder) / FOLDER
        if self._mode != "local":
            shutil.rmtree(log_dir, ignore_errors=True)
        return self._swanlab.init(
            mode=self._mode,
            on_online_error="offline",
            log_dir=str(log_dir),
            project=self.settings.project,
            workspace=self.settings.workspace,
            name=feed.name,
            group=feed.group,
            id=feed.id,
            resume="allow",
            config=feed.config,
            settings=self._own_settings(),
        )

    def _where(self, run: Any, feed: Feed) -> str:
        """One line for all trials of a sweep."""
        if self._mode == "online":
            return str(run.url.rpartition("/runs/")[0] if feed.group else run.url)
        folder = shlex.quote(str(self.folder))
        if self._mode == "local":
            return f"swanlab watch {folder}/{FOLDER}"
        return f"swanlab sync {folder}{'/trials/*' if feed.group else ''}/{FOLDER}/run-*"
