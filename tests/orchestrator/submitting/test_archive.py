"""What the cluster's head packs for a fetch."""

import shutil

import pytest

from orchestrator import InputError
from orchestrator.submitting.archive import whole_run
from tests.support import s3
from tests.support.releases import unpack_release


def test_a_result_is_mended_before_it_is_fetched_and_a_lost_one_is_not_sent(tmp_path):
    run = unpack_release(tmp_path) / "runs/finished"
    trained = (file := run / "adapter/adapter_model.safetensors").read_bytes()
    shutil.rmtree(file.parent)
    assert (whole_run(run, tmp_path), file.read_bytes()) == (run, trained)
    shutil.rmtree(run / "checkpoints")
    file.write_bytes(trained[:-9])
    with pytest.raises(InputError, match="no whole copy"):
        whole_run(run, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(s3.WEED is None, reason=s3.ABSENT)
def test_a_run_on_a_store_comes_with_the_tokens_that_eval_reads(tmp_path, tmp_path_factory):
    run = unpack_release(tmp_path) / "runs/finished"
    with s3.s3_server(tmp_path_factory.mktemp("s3")):
        copy = whole_run(s3.put_folder(run, "s3://bucket/finished"), tmp_path)
    for name in ("tokens/train.arrow", "tokens/validation.arrow"):
        assert (copy / name).read_bytes() == (run / name).read_bytes()
    assert not (copy / "checkpoints").exists()
