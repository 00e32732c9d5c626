import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec

import psutil
import pytest

from orchestrator import InputError
from orchestrator.tracking import processes
from tests.support.folders import metrics_of, write_run
from tests.support.trackers import KEY

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("swanlab", "tensorboardX", "tensorboard"))),
    reason="the trackers are not installed",
)


def test_a_trackers_process_ends_with_a_killed_driver(make_config, real_record, server, tmp_path):
    server.fault = "hang"
    folder = write_run(tmp_path / "run", real_record, metrics_of([3, 2]), status="running")
    config = make_config("tracking.swanlab=online", f"tracking.host={server.address}")
    script = (
        "import json, pathlib, sys; from orchestrator import events, load_config, tracking\n"
        "config, folder = load_config(json.loads(sys.argv[1])), pathlib.Path(sys.argv[2])\n"
        "with events.listening(print), tracking.tracked(config, folder): input()"
    )
    with subprocess.Popen(
        [sys.executable, "-uc", script, json.dumps(config.recorded()), folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    ) as driver:
        assert b"SwanLab: http://127.0.0.1" in driver.stdout.readline()
        (child,) = psutil.Process(driver.pid).children()
        driver.kill()
    deadline = time.monotonic() + 30
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if child.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(child.pid)
            time.sleep(0.05)


def test_mistakes_are_refused_before_a_worker_starts(make_config, train_on_gloo, monkeypatch):
    with pytest.raises(InputError, match="workers, which need no key") as refusal:
        train_on_gloo(make_config(f"env.SWANLAB_API_KEY={KEY}"))
    assert KEY not in str(refusal.value)
    monkeypatch.setattr(processes, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"tracking\.swanlab needs .* `swanlab` extra"):
        train_on_gloo(make_config("tracking.swanlab=offline"))
    assert not (make_config().output / "run" / "record.json").exists()
