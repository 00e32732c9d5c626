"""The driver puts a checkpoint together from its nodes' parts."""

from types import SimpleNamespace
from unittest import mock

import pytest
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

from orchestrator.pool.checkpoint_transfer import DriverTransfer
from orchestrator.pool.messages import Uploaded
from trainers.checkpoints.state import CheckpointState, file_sizes
from trainers.job import ModelSpec, TrainJob
from trainers.schedule import Progress
from trainers.storage.checksums import checksums_of
from trainers.storage.stores import Store, StoreDown


@pytest.mark.parametrize("spoilt", [None, "ours", "theirs", "state.json"])
def test_a_part_that_changes_on_the_way_is_refused(tmp_path, monkeypatch, spoilt):
    files = SubTreeFileSystem(str(tmp_path), LocalFileSystem())
    monkeypatch.setattr("trainers.storage.stores.client", lambda *_, **__: files)
    (sent := tmp_path / "bucket/staging/step-1").mkdir(parents=True)
    (sent / "theirs").write_text("the other node's")
    theirs, known = file_sizes(sent), checksums_of(sent, ["theirs"])
    (sent / "theirs").rename(tmp_path / "theirs")
    (sent / "ours").write_text("rank 0's")
    CheckpointState(Progress(1, 1, 0.5), 0, 1.0).seal(sent, known)
    ours = file_sizes(sent)
    (tmp_path / "theirs").rename(sent / "theirs")
    if spoilt:
        (sent / spoilt).write_bytes(bytes((sent / spoilt).stat().st_size))

    run = tmp_path / "run"
    mirror = mock.Mock(path=run, store=Store("s3://bucket"))
    mirror.name_of = lambda path: path.relative_to(run).as_posix()
    job = SimpleNamespace(model=ModelSpec(tmp_path), staging=run / "staging")
    transfer = DriverTransfer(mock.Mock(TrainJob, **vars(job)), mirror, nodes=2)
    assert transfer.receive(Uploaded(1, theirs)) is None
    if spoilt:
        with pytest.raises(StoreDown, match="other files"):
            transfer.receive(Uploaded(1, ours))
    else:
        folder = transfer.receive(Uploaded(1, ours)).folder
        assert CheckpointState.read(folder).checksums == checksums_of(folder, ["ours", "theirs"])
