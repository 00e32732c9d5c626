"""The blind test's layout and batches, from the config to the workers."""

import gc

import pytest
import torch

from orchestrator import RunFailed
from orchestrator.planning.hardware import Hardware
from tests.orchestrator.evaluation.pools import WatchedPools
from tests.support import plain
from tests.support.gloo import run_on
from tests.support.runs import evaluate_on_gloo
from tests.support.tiny import CHATML, chat, read_jsonl, write_jsonl


def weights_alive(_worker, ranks):
    gc.collect()
    alive = [one for one in gc.get_objects() if isinstance(one, torch.nn.Parameter)]
    return max(ranks.gather(sum(not one.is_meta for one in alive)))


@pytest.mark.parametrize(
    "training",
    [
        ["parallel={engine: deepspeed, zero: 3, workers: 2}"],
        ["parallel={engine: fsdp, workers: 2}", "lora=null"],
    ],
)
def test_a_model_that_one_worker_cannot_hold_answers_in_a_pipeline(
    make_config, train_on_gloo, tested, training
):
    pools = WatchedPools(Hardware(1e-6, on_gpu=False))
    run = train_on_gloo(make_config(*tested, *training, "train.steps=2"), new_pool=pools)
    plain.assert_stock_answers(run)
    assert [(job.engine.stages, job.batch) for job in pools.jobs] == [((1, 1), 1)] * 2
    setup = {"engine": "pipeline", "workers": 2, "copies": 1, "ranks_per_copy": 2, "batch": 1}
    assert run.record["blind_test"].items() >= setup.items()
    # One layer's nine, the embeddings, the norm and the head: training's shards are gone.
    assert run_on(2, weights_alive) == 12


def test_running_out_of_memory_makes_it_choose_again_and_keep_its_answers(
    make_config, train_on_gloo, tested
):
    pools = WatchedPools(fails=lambda job: "answering" if job.batch > 1 else None)
    run = train_on_gloo(make_config(*tested), new_pool=pools)
    plain.assert_stock_answers(run)
    assert [job.batch for job in pools.jobs] == [5, 2, 1, 1]
    assert "Out of memory while answering" in " ".join(run.record["warnings"])

    pools.jobs.clear()
    with pytest.raises(RunFailed, match="Out of memory"):
        evaluate_on_gloo(run.folder, ["blind_test.batch=2"], pools)
    assert {job.batch for job in pools.jobs} == {2}

    pools = WatchedPools(fails=lambda job: None if job.engine.stages else "loading the model")
    scores = evaluate_on_gloo(run.folder, ["blind_test.workers=2"], pools)
    assert [job.engine.stages for job in pools.jobs] == [(), (1, 1), (1, 1)]
    assert read_jsonl(run.folder / scores["predictions"]) == run.predictions


def test_a_model_that_is_still_thinking_gets_more_tokens(
    make_config, train_on_gloo, tmp_path, monkeypatch
):
    pools = WatchedPools()
    monkeypatch.setattr("orchestrator.evaluation.predictor.THINKING_TOKENS", 7)
    (template := tmp_path / "t.jinja").write_text(
        CHATML.replace("assistant\n", "assistant\n<think>\n")
    )
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat(f"pod {n}", "red") for n in range(9)])
    test = write_jsonl(tmp_path / "test.jsonl", [chat("disk", "red")])
    settings = (
        f"model.template={template}",
        f"data={{train: {rows}, validation: null, test: {test}}}",
    )
    finished = train_on_gloo(make_config(*settings), new_pool=pools)
    limits = [job.max_new_tokens for job in pools.jobs]
    scores = finished.record["blind_test"]
    assert limits[-2:] == [scores["max_new_tokens"], scores["max_new_tokens"] + 7]
    assert scores["undecided"]["base"] == 1
    assert finished.predictions[0]["base"].startswith("<think>")
