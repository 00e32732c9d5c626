"""Carries a job's files between an object store and nodes that share no folder.

The first rank of each node fetches the job's inputs, and uploads that node's part of each checkpoint
while training goes on. The driver puts the parts together in its own copy of the run.
"""

import hashlib
import queue
import shutil
import socket
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.pool.messages import Route, Uploaded
from orchestrator.runs.mirror import Mirror
from trainers.checkpoints.state import CheckpointState, file_sizes
from trainers.events import Saved, WorkerError
from trainers.job import AnswerJob, Job, TrainJob, members_of
from trainers.storage.stores import Store, StoreDown, StoreRefused, cache_folder

# With this many checkpoints waiting, training waits too, rather than fill the node's disk.
MOST_WAITING = 4
PROOF_SECONDS = 30


def inputs_of(job: TrainJob | AnswerJob, root: Path) -> dict[str, Path]:
    """By the job's field; `model` is a full fine-tune's result."""
    paths = {**vars(job), "model": job.model.folder, "staging": None}
    return {key: p for key, p in paths.items() if isinstance(p, Path) and p.is_relative_to(root)}


class NodeTransfer:
    """For one job, or one member of a shared job, on every rank."""

    def __init__(
        self,
        job: TrainJob | AnswerJob,
        route: Route,
        node: str,
        first: bool,
        post: Callable[[Any], None],
    ) -> None:
        self._job, self._route, self._first, self._post = job, route, first, post
        self._store, self._node = Store(route.uri, route.patience), node
        self._inputs = inputs_of(job, route.path)
        # The same for every attempt at one run, so that a killed one's files are cleared.
        some_input = self._name(job.train_tokens if isinstance(job, TrainJob) else route.path)
        key = hashlib.sha256(f"{route.uri} {some_input} {node}".encode()).hexdigest()[:16]
        self._here = cache_folder() / "jobs" / key
        self._waiting: queue.Queue[Saved | None] = queue.Queue(MOST_WAITING)
        self.transferring = False
        """Whether it waits for the store, which has a time limit of its own."""
        self._uploader = threading.Thread(target=self._upload, daemon=True)

    def fetch(self) -> Any:
        """The job with this node's paths. They hold the files once every rank has returned."""
        local: dict[str, Any] = {key: self._here / self._name(p) for key, p in self._inputs.items()}
        if isinstance(self._job, TrainJob):
            local["staging"] = self._here / self._name(self._job.staging)
        if self._first:
            shutil.rmtree(self._here, ignore_errors=True)
            local.get("staging", self._here).mkdir(parents=True)
            self.transferring = True
            self._prove_reach()
            for key, path in self._inputs.items():
                self._store.download_all(self._name(path), local[key])
            self.transferring = False
            self._uploader.start()
        if "model" in local:
            local["model"] = replace(self._job.model, folder=local["model"])
        return replace(self._job, **local)

    def send(self, saved: Saved) -> None:
        if self._first:
            self._waiting.put(saved)

    def finish(self) -> None:
        if self._first:
            self._waiting.put(None)
            self._uploader.join()
            shutil.rmtree(self._here, ignore_errors=True)

    def _prove_reach(self) -> None:
        try:
            Store(self._route.uri, PROOF_SECONDS).write(f".staging/reached-by-{self._node}", b"")
        except (StoreDown, StoreRefused) as error:
            kind = StoreDown if isinstance(error, StoreDown) else WorkerError
            raise kind(
                f"output: the node {socket.gethostname()} cannot write there. {error}"
            ) from None

    def _upload(self) -> None:
        while saved := self._waiting.get():
            self.transferring = True
            try:
                sizes = file_sizes(saved.folder)
                for name in sizes:
                    path = saved.folder / name
                    self._store.upload(path, path.relative_to(self._here).as_posix())
                shutil.rmtree(saved.folder, ignore_errors=True)
                self._post(Uploaded(saved.step, sizes, member=saved.member))
            except Exception as error:
                self._post(error)
            self.transferring = False

    def _name(self, path: Path) -> str:
        return path.relative_to(self._route.path).as_posix()


class DriverTransfer:
    def __init__(self, job: Job, mirror: Mirror, nodes: int) -> None:
        self._members, self._mirror, self._nodes = members_of(job), mirror, nodes
        self._parts: dict[Path, list[Uploaded]] = defaultdict(list)
        self.route = Route(mirror.path, mirror.store.uri, mirror.store.patience)
        mirror.flush()
        for path in (
            p for member in self._members for p in inputs_of(member, mirror.path).values()
        ):
            if ".staging" in path.relative_to(mirror.path).parts:  # The mirror leaves those out.
                mirror.store.upload(path, mirror.name_of(path))

    def receive(self, part: Uploaded) -> Saved | None:
        """The checkpoint, once every node's part of it is here."""
        job = self._members[part.member or 0]
        assert isinstance(job, TrainJob)
        folder, mirror = job.staging / f"step-{part.step}", self._mirror
        self._parts[folder].append(part)
        if len(self._parts[folder]) < self._nodes:
            return None
        sizes = {name: size for p in self._parts.pop(folder) for name, size in p.sizes.items()}
        for name in sizes:
            mirror.store.download(mirror.name_of(folder / name), folder / name)
        mirror.confirm()
        mirror.store.delete_folder(mirror.name_of(folder))
        try:
            # Rank 0 wrote it, and saw its own node's files alone.
            sent = CheckpointState.read(folder)
            whole = file_sizes(folder) == sizes and (
                sent.checksums.items() <= sent.seal(folder, {}).checksums.items()
            )
        except ValueError:
            whole = False
        if not whole:
            raise StoreDown(f"{mirror.store.uri} gave back other files than the workers had sent.")
        return Saved(part.step, folder, member=part.member)
