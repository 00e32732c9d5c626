"""An objective other than cross-entropy trains through the seam, and SFT pays nothing for it."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.engines import SPECS, assert_curves_agree, train_job
from tests.support.gloo import run_on
from tests.support.pairs import curves_with_pairs, plain_curves
from tests.support.tiny import VOCABULARY
from trainers.job import LoraSpec, MicroBatchLimit, ObjectiveSpec

LORA = LoraSpec(4, 8, ("q_proj", "down_proj"))
PAIRS = ObjectiveSpec("pairs", {"beta": 0.1})


@pytest.mark.parametrize(
    ("engine", "workers", "kind", "lora", "limit"),
    [
        ("ddp", 1, "qwen3", LORA, None),
        ("ddp", 2, "qwen3", None, 1),
        ("ddp", 2, "qwen3_5_text", LORA, 3),
        ("fsdp", 2, "llama", None, 3),
        ("zero3", 2, "qwen3", None, None),
    ],
    ids=lambda value: "lora" if value is LORA else str(value),
)
def test_a_function_of_two_sequences_equals_plain_autograd(
    tiny_model, tmp_path, engine, workers, kind, lora, limit
):
    """A limit of 1 or 3 sequences would tear a pair. Qwen3.5's rows are padded, the others' packed."""
    options = {"engine": SPECS[engine], "micro_batch": MicroBatchLimit(limit), "objective": PAIRS}
    job = train_job(tiny_model(kind), tmp_path, lora, **options)
    found = run_on(workers, partial(curves_with_pairs, job))
    assert_curves_agree(found, plain_curves(job))
    assert found["val_samples"] == [3, 3, 3]


class HeadProducts(TorchDispatchMode):
    """Counts the matrix products that have the vocabulary as a dimension."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # A sharded tensor first becomes plain ones.
        if func.__name__ == "mm.default":
            self.count += VOCABULARY in (*args[0].shape, *args[1].shape)
        return func(*args, **kwargs or {})


def head_products_in_a_step(job, worker, ranks):
    def note(event):
        if "loss" in getattr(event, "metrics", ()):
            counts.append(products.count)

    counts = []
    with HeadProducts() as products:
        curves_with_pairs(job, worker, ranks, note)
    return counts and counts[1] - counts[0]


@pytest.mark.parametrize(
    ("engine", "lora", "objective", "products"),
    [
        ("ddp", LORA, ObjectiveSpec(), 2),
        ("ddp", LORA, PAIRS, 2),
        *((engine, None, ObjectiveSpec(), 3) for engine in ("ddp", "fsdp", "zero3")),
        ("ddp", None, PAIRS, 4),
    ],
    ids=lambda value: "lora" if value is LORA else getattr(value, "name", str(value)),
)
def test_logits_are_computed_twice_only_for_a_trained_head_under_uneven_weights(
    tiny_model, tmp_path, engine, lora, objective, products
):
    job = train_job(
        tiny_model(), tmp_path, lora, engine=SPECS[engine], objective=objective, steps=2
    )
    assert run_on(2, partial(head_products_in_a_step, job)) == products
