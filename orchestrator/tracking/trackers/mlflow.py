"""MLflow's runs. A tag finds a run again, and a sweep's trials are the children of one run."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.environment import URL_PASSWORD
from orchestrator.config.tracking_section import DEFAULT_PROJECT, TrackingSection
from orchestrator.tracking.feed import Feed, Scalars
from orchestrator.tracking.trackers.base import Log, Tracker

ID_TAG, PARENT_TAG = "raysft.id", "mlflow.parentRunId"
# The server's limits.
MOST_METRICS, LONGEST_NAME, LONGEST_VALUE = 1000, 250, 6000
STATUSES = {"failed": "FAILED", "running": "KILLED", "interrupted": "KILLED"}
# Its own are minutes of silent tries. This process tries again itself, and says so.
DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


class MLflow(Tracker):
    name, most_open, tries_again = "MLflow", 64, True
    variables = ("MLFLOW_TRACKING_URI",)

    @staticmethod
    def requirements(settings: TrackingSection) -> dict[str, str]:
        return {"mlflow": "Install raysft with its `mlflow` extra."}

    @staticmethod
    def fallback(settings: TrackingSection) -> TrackingSection | None:
        """The server may be back."""
        return settings

    def __init__(self, settings: TrackingSection, folder: Path) -> None:
        super().__init__(settings, folder)
        for name, value in DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        self._client: Any = MlflowClient()
        self._experiment, self._parent = self._find_experiment(), ""
        self._waiting: dict[str, list[Any]] = {}
        self._open = 0

    def _find_experiment(self) -> str:
        chosen = self.settings.chosen_project
        if not chosen and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return number
        name = chosen or os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    @contextmanager
    def open(self, feed: Feed) -> Iterator[Log]:
        from mlflow.entities import Metric

        client, run = self._client, self._find(feed) or self._create(feed)
        own, self._parent = run.info.run_id, run.data.tags.get(PARENT_TAG, "")
        self._open += 1
        for each in filter(None, (own, self._parent)):
            client.update_run(each, "RUNNING")
        self._describe(run, feed)
        events.say(f"MLflow: {self._where(self._parent or own)}")
        sent = {
            (m.key, m.step) for key in run.data.metrics for m in client.get_metric_history(own, key)
        }

        def log(step: int, values: Scalars) -> None:
            now, waiting = int(time.time() * 1000), self._waiting.setdefault(own, [])
            new = ((_key(name), value) for name, value in values.items())
            waiting += [
                Metric(key, value, now, step) for key, value in new if (key, step) not in sent
            ]
            if len(waiting) >= MOST_METRICS:
                self.flush()

        yield log
        self.flush()
        client.set_terminated(own, STATUSES.get(feed.record.status, "FINISHED"))
        self._open -= 1
        if self._parent and not self._open:
            client.set_terminated(self._parent)

    def flush(self) -> None:
        while self._waiting:
            run, metrics = self._waiting.popitem()
            self._client.log_batch(run, metrics)

    def _find(self, feed: Feed) -> Any:
        found = self._client.search_runs([self._experiment], f"tags.`{ID_TAG}` = '{feed.id}'")
        return found[0] if found else None

    def _create(self, feed: Feed) -> Any:
        tags = {ID_TAG: feed.id}
        if feed.group:
            tags[PARENT_TAG] = self._parent or self._parent_of_siblings(feed.group)
        return self._client.create_run(self._experiment, tags=tags, run_name=feed.name)

    def _parent_of_siblings(self, name: str) -> str:
        """Not by its name, which another sweep may have had."""
        for folder in sorted(self.folder.glob("trials/*/")):
            (sibling := Feed(folder)).look()
            run = sibling.has_news and self._find(sibling)
            if run and PARENT_TAG in run.data.tags:
                return str(run.data.tags[PARENT_TAG])
        return str(self._client.create_run(self._experiment, run_name=name).info.run_id)

    def _describe(self, run: Any, feed: Feed) -> None:
        """MLflow never changes a parameter, so each keeps its first value."""
        from mlflow.entities import Param

        texts = {
            _key(k): v if isinstance(v, str) else json.dumps(v) for k, v in feed.config.items()
        }
        new = [
            Param(k, text[:LONGEST_VALUE]) for k, text in texts.items() if k not in run.data.params
        ]
        self._client.log_batch(run.info.run_id, params=new)

    def _where(self, run: str) -> str:
        address = URL_PASSWORD.sub("://", self._client.tracking_uri).rstrip("/")
        if not address.startswith("http"):
            return f"run {run} of experiment {self._experiment}"
        return f"{address}/#/experiments/{self._experiment}/runs/{run}"


def _key(name: str) -> str:
    """A field of the user's data may be in it."""
    return re.sub(r"[^\w./ -]|\.(?=\.|/|$)|/(?=/|$)", "_", name)[:LONGEST_NAME]
