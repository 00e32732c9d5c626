"""The `raysft` command as a process of its own, with the real Ray that it starts."""

import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil

MARK = "RAYSFT_TEST_COMMAND"


class Command:
    def __init__(self, *arguments, folder, env=None, prefix=(), python=sys.executable):
        self._mark = uuid.uuid4().hex
        self._log = folder / f"{self._mark}.log"
        # Ray's processes keep their environment readable only if they don't retitle themselves.
        environment = {**os.environ, MARK: self._mark, "SPT_NOENV": "1", **(env or {})}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, python, "-P", "-m", "orchestrator", *map(str, arguments)],
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        print(self.output)

    @property
    def output(self):
        return self._log.read_text()

    def family(self):
        """Every live process that descends from the command, orphans too."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (
                    process.environ().get(MARK) == self._mark
                    and process.status() != psutil.STATUS_ZOMBIE
                ):
                    found.append(process)
        return found

    def wait_until(self, condition, seconds=600, pause=0.05):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert self.process.poll() is None, "the command ended first"
            assert time.monotonic() < deadline
            time.sleep(pause)
        return found

    def finish(self):
        """Its exit status, once all that it started is gone too."""
        status = self.process.wait(600)
        deadline = time.monotonic() + 60
        while (left := self.family()) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert not [process.cmdline() for process in left]
        return status
