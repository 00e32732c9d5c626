"""The job that packs a run for `raysft submit --fetch`. It runs on the cluster's head.

The dashboard serves Ray's log folder and nothing else, so the run is packed there. The job then
waits to be stopped, and removes what it packed.
"""

import json
import logging
import signal
import sys
import tempfile
import time
from pathlib import Path

import ray

from orchestrator.config.loading import load
from orchestrator.errors import InputError, RunFailed
from orchestrator.runs.output import lasting_output, run_location
from orchestrator.submitting.archive import pack_run, whole_run
from orchestrator.submitting.fetching import READY

# For a laptop that goes away without stopping the job. A download that has begun can still finish.
KEPT_SECONDS = 3600


def _offer_run(config_file: str) -> None:
    config = load(config_file)
    location = run_location(config.model_copy(update={"output": lasting_output(config)}))
    with ray.init(logging_level=logging.CRITICAL, log_to_driver=False) as context:
        logs = Path(context.address_info["session_dir"], "logs")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory(prefix="raysft-fetch-", dir=logs) as scratch:
        archive = Path(scratch, "run.tar")
        pack_run(whole_run(location, Path(scratch)), archive)
        offer = {"file": str(archive.relative_to(logs)), "bytes": archive.stat().st_size}
        print(READY + json.dumps(offer), flush=True)
        time.sleep(KEPT_SECONDS)


if __name__ == "__main__":
    try:
        _offer_run(sys.argv[1])
    except (InputError, RunFailed, OSError) as error:
        sys.exit(str(error))
