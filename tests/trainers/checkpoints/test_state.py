"""state.json keeps its keys, whatever the code calls its fields."""

import json
from dataclasses import astuple

import pytest

from trainers.checkpoints.state import STATE_FILE, CheckpointState

# Format 2, beside a file `weights` that holds "abc".
STORED = """\
{
  "checksums": {
    "weights": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
  },
  "file_sizes": {
    "weights": 3
  },
  "format": 2,
  "loss_scale": 1024.0,
  "progress": {
    "best_step": 6,
    "best_val_loss": 0.5,
    "step": 9,
    "validations_since_best": 1
  },
  "seed": 42,
  "sha256": "a0c4f7121b141d56ea9b2b9112da78386b93ae161af7e0d0a57affbd7a6a0417"
}"""


def read(folder, text):
    (folder / STATE_FILE).write_text(text)
    return CheckpointState.read(folder)


def test_a_stored_file_is_read_and_written_back_unchanged(tmp_path):
    state = read(tmp_path, STORED)
    assert astuple(state)[:4] == ((9, 6, 0.5, 1), 42, 1024.0, {"weights": 3})
    (tmp_path / STATE_FILE).unlink()
    (tmp_path / "weights").write_text("abc")
    state.seal(tmp_path, {})
    assert (tmp_path / STATE_FILE).read_text() == STORED


def test_format_1_has_no_checksums_and_needs_all_other_keys(tmp_path):
    stored = json.loads(STORED) | {"format": 1}
    del stored["sha256"], stored["checksums"]
    assert read(tmp_path, json.dumps(stored)).checksums == {}
    del stored["progress"]["best_step"]
    with pytest.raises(ValueError, match="not a checkpoint's state"):
        read(tmp_path, json.dumps(stored))
