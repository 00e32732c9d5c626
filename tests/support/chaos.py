"""A real `raysft train` on a real cluster, and the things that can befall it."""

import json
import os
import signal
import time
from contextlib import ExitStack, suppress

from orchestrator.runs.folder import RunFolder
from tests.support.cli import write_config
from tests.support.processes import Command
from trainers.storage.stores import cache_folder, is_uri


def last_step_in(folder):
    with suppress(OSError, ValueError, IndexError):
        return json.loads((folder / "metrics.jsonl").read_bytes().splitlines()[-1])["step"]
    return 0


class Victim(ExitStack):
    """Each fault returns once the run has taken a step that it had not taken before."""

    def __init__(self, config, nodes, scratch, store=None):
        super().__init__()
        self._config, self._nodes, self._scratch, self._store = config, nodes, scratch, store
        self._file = write_config(config, scratch / f"{config.name}.yaml")
        self.recoveries = []
        """Seconds from each lost node to the next step."""
        self.start()

    def start(self):
        self.command = self.enter_context(Command("train", self._file, folder=self._scratch))

    @property
    def folder(self):
        """The one that the driver works in."""
        output, name = self._config.output, self._config.name
        if not is_uri(output):
            return RunFolder(output / name)
        return RunFolder(next(cache_folder().glob(f"runs/*/*/{name}"), self._scratch / "none"))

    @property
    def record(self):
        record = self.folder.read_record()
        return record.document() if record else {"attempts": [], "hardware": []}

    @property
    def step(self):
        return last_step_in(self.folder.path)

    def wait_for_step(self, step):
        self.command.wait_until(lambda: self.step >= step)

    def kill_worker(self):
        self._restarted_by(os.kill, self.record["hardware"][-1]["pid"], signal.SIGKILL)

    def freeze_rank(self):
        pid = self.record["hardware"][-1]["pid"]
        try:
            self._restarted_by(os.kill, pid, signal.SIGSTOP)
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def add_node(self):
        self._restarted_by(lambda: self._nodes.add(1, **self._config.parallel.labels))

    def remove_node(self):
        self.recoveries.append(self._restarted_by(self._nodes.remove, self._last_node()))

    def drain_node(self):
        self._restarted_by(self._nodes.drain, node := self._last_node())
        self._nodes.remove(node)

    def kill_driver(self):
        self._restarted_by(self._replace_driver)

    def kill_during_save(self):
        def kill():
            self.command.wait_until(
                lambda: any(self.folder.path.glob(".staging/*/step-*/*")), pause=0.005
            )
            for worker in workers:
                os.kill(worker["pid"], signal.SIGKILL)
            self._replace_driver()

        workers = self.record["hardware"]
        self._restarted_by(kill)

    def stop_store(self, seconds=10):
        self._store.stop()
        time.sleep(seconds)
        self._store.start()
        self.wait_for_step(self.step + 1)

    def fill_disk(self):
        def fill():
            said = self.command.output.count("Trying again")
            with (filler := self._config.output / "filler").open("wb", buffering=0) as file:
                while self.command.output.count("Trying again") == said:
                    assert self.command.process.poll() is None
                    try:
                        file.write(bytes(2**16))
                    except OSError:
                        time.sleep(0.005)
            filler.unlink()

        self._restarted_by(fill)

    def _last_node(self):
        return self._nodes.by_id[self.record["hardware"][-1]["node"]]

    def _replace_driver(self):
        self.command.process.kill()
        self.command.process.wait()
        self.start()

    def _restarted_by(self, fault, *arguments):
        """Gives the seconds until new workers had taken their first step."""
        known, began = {attempt["id"] for attempt in self.record["attempts"]}, time.monotonic()
        fault(*arguments)

        def stepping_again():
            newest = self.record["attempts"][-1:]
            fresh = newest and newest[0]["id"] not in known and newest[0]["workers"]
            return fresh and self.step > newest[0]["from_step"]

        self.command.wait_until(stepping_again, pause=0.1)
        return time.monotonic() - began
