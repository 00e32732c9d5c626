"""The blind test's layout and batches, from the config to the workers."""

import gc
import re
from dataclasses import replace

import pytest
import torch

from orchestrator import InputError, RunFailed, evaluate
from orchestrator.planning.hardware import GIB, RESERVED_BYTES, USABLE_SHARE, Hardware
from orchestrator.pool.failures import WorkerOutOfMemory
from tests.support import plain
from tests.support.gloo import GlooPool, run_on
from tests.support.tiny import read_jsonl
from trainers.events import Answered
from trainers.job import AnswerJob


@pytest.fixture
def tested(data_files):
    return [f"data.test={data_files['test']}", "blind_test.max_new_tokens=6", "train.lr=2e-2"]


@pytest.fixture
def jobs(monkeypatch):
    """Each answering job. One for which `jobs.fails` gives an activity runs out of memory in it."""

    class Jobs(list):
        def fails(self, job):
            return None

    seen, run = Jobs(), GlooPool.run

    def watched(pool, job, report, *others):
        if not isinstance(job, AnswerJob):
            return run(pool, job, report, *others)
        seen.append(job)
        if (doing := seen.fails(job)) is None:
            return run(pool, job, report)
        if doing == "answering":
            run(pool, job, (events := []).append)
            first = next(event for event in events if isinstance(event, Answered))
            report(Answered(first.answers[:1]))
        raise WorkerOutOfMemory("Out of memory.", doing=doing)

    monkeypatch.setattr(GlooPool, "run", watched)
    return seen


def give_workers(monkeypatch, hardware):
    start = GlooPool.start

    def started(pool, *layouts):
        start(pool, *layouts)
        pool.hardware = hardware

    monkeypatch.setattr(GlooPool, "start", started)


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
    make_config, train_on_gloo, tested, jobs, monkeypatch, training
):
    give_workers(monkeypatch, Hardware(1e-6, on_gpu=False))
    run = train_on_gloo(make_config(*tested, *training))
    plain.assert_stock_answers(run)
    assert [(job.engine.stages, job.batch) for job in jobs] == [((1, 1), 1)] * 2
    setup = {"engine": "pipeline", "workers": 2, "copies": 1, "ranks_per_copy": 2, "batch": 1}
    assert run.record["blind_test"].items() >= setup.items()
    # One layer's nine, the embeddings, the norm and the head: training's shards are gone.
    assert run_on(2, weights_alive) == 12


def test_running_out_of_memory_makes_it_choose_again_and_keep_its_answers(
    make_config, train_on_gloo, tested, jobs
):
    jobs.fails = lambda job: "answering" if job.batch > 1 else None
    run = train_on_gloo(make_config(*tested))
    plain.assert_stock_answers(run)
    assert [job.batch for job in jobs] == [5, 2, 1, 1]
    assert "Out of memory while answering" in " ".join(run.record["warnings"])

    jobs.clear()
    with pytest.raises(RunFailed, match="Out of memory"):
        evaluate(run.folder, ["blind_test.batch=2"])
    assert {job.batch for job in jobs} == {2}

    jobs.clear()
    jobs.fails = lambda job: None if job.engine.stages else "loading the model"
    scores = evaluate(run.folder, ["blind_test.workers=2"])
    assert [job.engine.stages for job in jobs] == [(), (1, 1), (1, 1)]
    assert read_jsonl(run.folder / scores["predictions"]) == run.predictions


def card(usable_bytes):
    return Hardware((usable_bytes + RESERVED_BYTES) / USABLE_SHARE / GIB)


@pytest.mark.parametrize("known", [True, False])
def test_a_test_that_cannot_fit_is_refused_before_training(
    make_config, train_on_gloo, tested, monkeypatch, known
):
    """Before any worker starts, where the cluster names its cards."""
    if known:
        monkeypatch.setattr(GlooPool, "survey", lambda _: card(5e7))
        monkeypatch.delattr(GlooPool, "start")
    else:
        give_workers(monkeypatch, card(5e7))
    monkeypatch.delattr(GlooPool, "run")
    with pytest.raises(InputError, match=r"blind test needs .* blind_test\.max_new_tokens="):
        train_on_gloo(make_config(*tested, "blind_test.max_new_tokens=1000000"))


def test_what_cannot_fit_is_refused_with_remedies_that_work(
    make_config, train_on_gloo, tested, tiny_model, jobs, monkeypatch
):
    model = f"model={{path: {tiny_model(num_hidden_layers=5)}, dtype: float32}}"
    run = train_on_gloo(make_config(*tested, model, "train.steps=2"))
    give_workers(monkeypatch, card(3e6))
    jobs.clear()
    for wish, remedies in [
        ("blind_test={batch: 5, max_new_tokens: 1500}", ["batch"]),
        ("blind_test={max_new_tokens: 3500}", ["workers", "max_new_tokens"]),
    ]:
        with pytest.raises(InputError, match=r"needs about .* \(.*test.jsonl:\d\)") as refusal:
            evaluate(run.folder, [wish])
        assert not jobs
        offered = re.findall(r"blind_test\.(\w+)=(\w+)", str(refusal.value))
        assert [key for key, _ in offered] == remedies
        with monkeypatch.context() as patch:
            ask = GlooPool.run  # Thousands of tokens from a random model would only take time.
            patch.setattr(GlooPool, "run", lambda p, j, r: ask(p, replace(j, max_new_tokens=1), r))  # noqa: B023
            for key, value in offered:
                assert evaluate(run.folder, [wish, f"blind_test.{key}={value}"])["rows"] == 5
        jobs.clear()
