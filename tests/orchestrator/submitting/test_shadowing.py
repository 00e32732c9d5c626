import subprocess
import sys

import pytest

from orchestrator.submitting.shadowing import refuse_shadowed_trainers

CHECK = f"from {refuse_shadowed_trainers.__module__} import *; refuse_shadowed_trainers()"


@pytest.mark.parametrize("file", ["trainers/__init__.py", "trainers.py"])
def test_a_users_trainers_is_named_and_not_run(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("raise SystemExit('it ran')")
    done = subprocess.run(
        [sys.executable, "-c", CHECK], cwd=tmp_path, capture_output=True, text=True
    )
    assert f"{tmp_path / file.partition('/')[0]} hides raysft's own" in done.stderr
    subprocess.run([sys.executable, "-P", "-c", CHECK], cwd=tmp_path, check=True)
