"""A node whose download outlasts the collectives' timeout."""

import threading
import time
import uuid
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from torch.distributed.distributed_c10d import _set_pg_timeout

from tests.support.gloo import GlooPool, run_on
from trainers.distributed.ranks import COLLECTIVE_TIMEOUT
from trainers.job import ModelSpec
from trainers.storage import downloading
from trainers.storage.stores import Store, cached_copy

SHORT_TIMEOUT, DOWNLOAD_SECONDS = timedelta(seconds=0.5), 2
slow = partial(pytest.param, marks=pytest.mark.slow)


def _slow_down_the_next_job(worker, ranks):
    def run(job, report):
        del worker.run

        def download(*_, **__):
            # Only for as long as the slow one takes, or a busy machine would meet the timeout.
            _set_pg_timeout(SHORT_TIMEOUT)
            threading.Timer(DOWNLOAD_SECONDS - 0.1, _set_pg_timeout, [COLLECTIVE_TIMEOUT]).start()
            time.sleep(DOWNLOAD_SECONDS * ranks.rank)
            downloads.append(job.model.folder)
            return job.model.folder

        downloads = []
        absent = replace(job.model, folder=Path("/absent"), hub_id=f"org/{uuid.uuid4().hex}")
        with mock.patch("trainers.storage.model_files.download", download):
            outcome = worker.run(replace(job, model=absent), report)
        assert len(downloads) == 1
        return outcome

    worker.run = run


@pytest.mark.parametrize(
    "engine", ["deepspeed, zero: 3", slow("ddp"), slow("fsdp"), slow("megatron")]
)
def test_training_and_the_blind_test_wait_for_it(
    make_config, train_on_gloo, data_files, monkeypatch, engine
):
    def run(pool, job, *arguments):
        run_on(2, _slow_down_the_next_job, megatron=bool(job.engine.megatron))
        return run_job(pool, job, *arguments)

    run_job = GlooPool.run
    monkeypatch.setattr(GlooPool, "run", run)
    blind = [f"data.test={data_files['test']}", "blind_test.max_new_tokens=2", "train.steps=2"]
    record = train_on_gloo(make_config(f"parallel={{engine: {engine}, workers: 2}}", *blind)).record
    assert [attempt["status"] for attempt in record["attempts"]] == ["finished"]
    assert record["blind_test"]["rows"] == 5


def test_a_download_from_a_store_is_watched_where_it_lands(monkeypatch):
    monkeypatch.setattr(downloading, "_resident", lambda: 0)
    folder = cached_copy(Store("s3://bucket/model"), {}, [])
    spec = ModelSpec(Path("/the/drivers/cache", *folder.parts[-2:]), uri="s3://bucket/model")
    before = downloading.download_mark(spec)
    assert downloading.download_mark(spec) == before
    (folder / ".model.safetensors.new").write_bytes(b"more")
    assert downloading.download_mark(spec) != before
