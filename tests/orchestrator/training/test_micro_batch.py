"""Choosing again after a real allocation has failed in a real worker."""

from functools import partial

import pytest

from orchestrator import RunFailed
from orchestrator.pool.failures import error_of_end
from orchestrator.pool.messages import GroupEnded
from tests.support import plain, short_of_memory
from tests.support.gloo import GlooPool, run_on
from tests.support.runs import Run, assert_same_curves
from trainers.events import OutOfMemory
from trainers.out_of_memory import is_out_of_memory

slow = partial(pytest.param, marks=pytest.mark.slow)
MEGATRON = "parallel={engine: megatron, workers: 2}"


@pytest.fixture
def config_of(make_config, tmp_path):
    return partial(make_config, *short_of_memory.even_rows(tmp_path), "parallel.retries=0")


@pytest.fixture
def train_short(train_on_gloo, monkeypatch):
    run_job = GlooPool.run

    def train(config, pause_at=None, **shortage):
        def run(pool, job, *arguments):
            on_group = partial(run_on, len(pool.workers), megatron=bool(job.engine.megatron))
            on_group(partial(short_of_memory.install, **shortage))
            outcome = run_job(pool, job, *arguments)
            on_group(short_of_memory.uninstall)
            return outcome

        monkeypatch.setattr(GlooPool, "run", run)
        return train_on_gloo(config, pause_at)

    return train


def failed_choices(run):
    keys = ("micro_batch", "filled", "recompute", "doing")
    return [tuple(map(entry.get, keys)) for entry in run.record["out_of_memory"]]


def assert_unbroken(run, config):
    assert_same_curves(run.curves, plain.train(config, {"target_modules": "all-linear"}))


@pytest.mark.parametrize(
    ("engine", "where"),
    [
        ("ddp", "backward"),
        ("fsdp", "validation"),
        ("deepspeed, zero: 3", "forward"),
        slow("ddp", "forward"),
        slow("ddp", "validation"),
        slow("fsdp", "forward"),
        slow("fsdp", "backward"),
        slow("deepspeed, zero: 2", "backward"),
        slow("deepspeed, zero: 3", "backward"),
        slow("deepspeed, zero: 3", "validation"),
    ],
)
def test_one_rank_runs_out_and_the_run_goes_on(config_of, train_short, capsys, engine, where):
    config = config_of(f"parallel={{engine: {engine}, workers: 2, retries: 0}}")
    run = train_short(config, rows=2, rank=1, where=where, from_step=5)
    doing = "validating" if where == "validation" else "training"
    assert failed_choices(run) == [(4, True, False, doing)]
    assert [attempt["status"] for attempt in run.record["attempts"]] == ["failed", "finished"]
    assert run.record["plan"]["micro_batch"] == 2
    assert f"Out of memory while {doing}" in capsys.readouterr().out
    assert_unbroken(run, config)


@pytest.mark.slow
def test_megatron_goes_on_too(config_of, train_on_gloo, train_short):
    pytest.importorskip("swift")
    whole = train_on_gloo(config_of(MEGATRON, "name=whole"))
    run = train_short(config_of(MEGATRON), rows=0.5, rank=1, from_step=5)
    assert failed_choices(run) == [(rows, True, False, "training") for rows in (4, 2, 1)]
    assert run.record["setup"]["recompute"]
    assert_same_curves(run.curves, whole.curves)


def test_recompute_is_chosen_and_a_resume_keeps_it(config_of, train_short, capsys):
    config = config_of("train.micro_batch=2")
    train_short(config, pause_at=3, rows=1)
    run = train_short(config, rows=1)
    assert failed_choices(run) == [(2, False, False, "training")]
    assert [a["status"] for a in run.record["attempts"]] == ["failed", "paused", "finished"]
    assert (run.record["plan"]["micro_batch"], run.record["setup"]["recompute"]) == (2, True)
    assert "Taking micro-batches of 2 rows and recompute on" in capsys.readouterr().out
    assert_unbroken(run, config)


def test_with_nothing_left_to_choose_the_remedies_are_given(config_of, train_short):
    config = config_of("train.global_batch=2", "train.recompute=false")
    for _ in range(2):
        with pytest.raises(RunFailed, match=r"(?s)the peak was.*recompute=true.*nf4") as failure:
            train_short(config, rows=0)
        assert "micro_batch=1" not in str(failure.value)
    # The second command tries only the smallest, though the first took no step.
    assert [choice[:3] for choice in failed_choices(Run(config.output / "run"))] == [
        (2, True, False), (1, True, False), (1, False, False), (1, False, False),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("NCCL error in: NCCLUtils.cpp\nLast error:\nCuda failure 2 'out of memory'", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_other_allocators_failures_are_recognised(text, short):
    assert is_out_of_memory(RuntimeError(text)) == short


def test_rays_kill_for_host_memory_is_chosen_again_only_on_cpu():
    end = GroupEnded("1 worker(s) were killed due to the node running low on memory.")
    assert isinstance(error_of_end(end, "training"), OutOfMemory)
    assert type(error_of_end(end, None)) is RunFailed
