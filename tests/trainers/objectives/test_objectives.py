"""DPO and ORPO against their papers, on every engine; and SFT pays nothing for their seam."""

from functools import partial

import pytest
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.engines import SPECS, curves_of, train_job
from tests.support.gloo import end_groups, run_on
from tests.support.pairs import plain_curves
from tests.support.runs import assert_same_curves
from tests.support.tiny import VOCABULARY
from trainers.job import LoraSpec, ObjectiveSpec

LORA = LoraSpec(4, 8, ("q_proj", "down_proj"))
PAIRS = ObjectiveSpec("orpo", {"beta": 0.1})
FULL = ["lora=null", "train.eps=1e-6"]


@pytest.mark.parametrize(
    ("objective", "kind", "parallel", "others"),
    [
        ("dpo", "qwen3", "workers: 1", []),
        ("dpo", "llama", "workers: 3", ["train.micro_batch=1"]),
        ("dpo", "llama", "engine: deepspeed, zero: 3, workers: 2", FULL),
        ("dpo", "llama", "engine: fsdp, workers: 2", ["model.quantize=nf4"]),
        ("dpo", "qwen3", "engine: fsdp, cp: 2", FULL),
        ("orpo", "qwen3_5_text", "workers: 1", []),
        ("orpo", "llama", "workers: 3", FULL),
        ("orpo", "qwen3", "engine: deepspeed, zero: 3, workers: 2", []),
        ("orpo", "llama", "engine: fsdp, workers: 2", []),
    ],
)
def test_a_run_that_is_interrupted_has_the_papers_curve(
    make_config, train_on_gloo, pair_data, objective, kind, parallel, others
):
    keys = [f"train.objective={objective}", "train.beta=0.3", f"parallel={{{parallel}}}"]
    config = make_config(*pair_data, *keys, *others, kind=kind)
    train_on_gloo(config, pause_at=2)
    run, expected = train_on_gloo(config), plain_curves(config)
    assert_same_curves(run.curves, expected)
    for name in ("reward_margin", "val_reward_margin"):
        assert run.curve(name) == pytest.approx(expected[name], abs=1e-4)
    assert run.curve("val_samples") == [7, 7, 7]


def test_the_reference_is_computed_once_and_what_is_damaged_again(
    make_config, train_on_gloo, pair_data, capsys
):
    config = make_config(*pair_data, "train.objective=dpo")
    stored = train_on_gloo(config, pause_at=2).folder / "tokens/reference.txt"
    assert "Scoring 8 train pairs" in capsys.readouterr().out
    train, validation = stored.read_text().split("\n")[1:]
    stored.write_text(f"{train}\n{validation.replace('[-', '[-1')}")
    end_groups()  # As after a kill, no worker remembers any.
    run = train_on_gloo(config)
    said = capsys.readouterr().out
    assert "Scoring 9 train pairs" in said and "Scoring 7 validation pairs" in said
    assert_same_curves(run.curves, plain_curves(config))
    first = run.metrics[0]
    assert (first["val_reward_accuracy"], first["val_reward_margin"]) == (0.5, 0)
    step = run.metrics[1]
    assert step["computed_tokens"] < 0.9 * step["tokens"]


class HeadProducts(TorchDispatchMode):
    """Counts the matrix products that have the vocabulary as a dimension."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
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
        curves_of(job, worker, ranks, note)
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
