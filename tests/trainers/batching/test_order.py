import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_scheduler

from trainers.batching.order import rows_of_step, steps_per_epoch
from trainers.job import OptimizerSpec
from trainers.schedule import Cadence, Progress, learning_rate


@given(st.integers(1, 60), st.integers(1, 70), st.integers(0, 2**32 - 1), st.integers(0, 3))
def test_an_epoch_holds_each_row_once(rows, batch, seed, epoch):
    steps = steps_per_epoch(rows, batch)
    batches = [rows_of_step(epoch * steps + step + 1, rows, batch, seed) for step in range(steps)]
    assert sorted(row for rows_ in batches for row in rows_) == list(range(rows))
    assert all(len(full) == batch for full in batches[:-1])


def test_the_order_is_part_of_the_checkpoint_format():
    assert [rows_of_step(step, 10, 4, 42) for step in (1, 3, 4)] == [
        [5, 0, 6, 4],
        [8, 9],
        [3, 1, 2, 9],
    ]


@given(st.sampled_from(["cosine", "linear", "constant"]), st.integers(1, 30), st.integers(0, 30))
def test_rates_equal_transformers_schedulers(schedule, steps, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    theirs = get_scheduler(
        schedule.replace("constant", "constant_with_warmup"), optimizer, warmup, steps
    )
    for step in range(1, steps + 1):
        ours = learning_rate(step, steps, OptimizerSpec(0.5, schedule, warmup))
        assert ours == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_patience_counts_validations_since_the_best():
    cadence, progress = Cadence(steps=100, eval_every=10, patience=2), Progress()
    endings = []
    for progress.step, loss in zip(range(0, 50, 10), [3.0, 3.5, 2.0, 2.0, 2.5], strict=True):
        progress.record_validation(loss)
        endings.append(cadence.ending(progress))
    assert endings == [None, None, None, None, "early_stopped"]
    assert (progress.best_step, progress.best_val_loss) == (20, 2.0)


def test_the_last_step_is_validated_and_a_pause_only_saved():
    cadence = Cadence(steps=7, eval_every=3, until_step=4)
    assert [step for step in range(8) if cadence.validates(step)] == [0, 3, 6, 7]
    assert [step for step in range(8) if cadence.saves(step)] == [0, 3, 4, 6, 7]
    assert cadence.ending(Progress(4)) == "paused"


@given(st.integers(0, 9), st.integers(0, 20), st.integers(1, 20), st.sampled_from([0, 0.1, 0.5]))
def test_a_floor_and_warm_up_stable_decay_are_transformers_own(warmup, stable, decay, floor):
    steps = warmup + stable + decay
    for ours, theirs, options in [
        ("cosine", "cosine_with_min_lr", {"min_lr_rate": floor}),
        ("wsd", "warmup_stable_decay", {"min_lr_ratio": floor, "num_decay_steps": decay}),
    ]:
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
        (share,) = get_scheduler(theirs, optimizer, warmup, steps, options).lr_lambdas
        spec = OptimizerSpec(0.3, ours, warmup, min_lr_ratio=floor, decay_steps=decay)
        rates = [learning_rate(done + 1, steps, spec) for done in range(steps)]
        assert rates == pytest.approx([0.3 * share(done) for done in range(steps)])
