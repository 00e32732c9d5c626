import subprocess
import sys

import pytest


@pytest.mark.parametrize("file", ["trainers/__init__.py", "trainers.py"])
def test_a_users_trainers_is_named_and_not_run(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("raise SystemExit('it ran')")
    command = [sys.executable, "-m", "orchestrator", "train", "job.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith(f"{tmp_path / file.partition('/')[0]} hides raysft's own")
