"""The loop on DDP against plain transformers and PEFT."""

import pytest

from tests.support import plain
from tests.support.runs import assert_same_curves
from tests.support.tiny import make_model, read_jsonl, write_jsonl

ALL_LINEAR = {"target_modules": "all-linear"}


@pytest.mark.parametrize(
    "overrides",
    [
        ["parallel.workers=1"],
        ["parallel.workers=3"],
        ["parallel.workers=2", "train.micro_batch=1", "train.recompute=true"],
        ["train.schedule=linear", "train.weight_decay=0.5", "train.warmup=2", "seed=7"],
    ],
    ids=" ".join,
)
def test_curves_equal_the_plain_loop(make_config, train_on_gloo, overrides):
    config = make_config(*overrides)
    run = train_on_gloo(config)
    assert_same_curves(run.curves, plain.train(config, ALL_LINEAR))
    assert run.steps_with("loss") == [1, 2, 3, 4, 5, 6]
    assert run.steps_with("val_loss") == [0, 3, 6]
    assert run.curve("val_samples") == [7, 7, 7]
    assert run.record["setup"]["packed"]
    plain.assert_delivers_its_best(run)


def test_a_single_validation_row_counts_once(make_config, train_on_gloo, data_files, tmp_path):
    one = write_jsonl(tmp_path / "one.jsonl", read_jsonl(data_files["validation"])[:1])
    config = make_config("parallel.workers=3", f"data.validation={one}")
    run = train_on_gloo(config)
    assert_same_curves(run.curves, plain.train(config, ALL_LINEAR))
    assert run.curve("val_samples") == [1, 1, 1]


@pytest.mark.parametrize(
    ("kind", "packed"),
    [
        ("mistral", True),
        ("gemma2", True),
        ("granitemoe", True),
        ("gpt_oss", True),
        ("gpt2", True),
        ("qwen3_5", True),
        ("qwen3_next", False),
    ],
)
def test_architectures_with_ways_of_their_own(make_config, train_on_gloo, kind, packed):
    config = make_config("lora.targets=attention", kind=kind)
    run = train_on_gloo(config)
    targets = {"target_modules": r".*attn\.(\w+_proj|in_proj\w*|c_attn)"}
    assert_same_curves(run.curves, plain.train(config, targets))
    assert (run.record["setup"]["packed"], run.record["setup"]["chunked_logits"]) == (packed, True)
    assert any("padded" in warning for warning in run.record["warnings"]) != packed
    plain.assert_delivers_its_best(run)


@pytest.mark.parametrize("engine", ["ddp", "deepspeed"])
def test_dropout_resumes_exactly(make_config, train_on_gloo, engine):
    settings = ["lora.dropout=0.3", "parallel.workers=2", f"parallel.engine={engine}"]
    unbroken = train_on_gloo(make_config(*settings, "name=unbroken"))
    train_on_gloo(make_config(*settings), pause_at=4)
    assert_same_curves(train_on_gloo(make_config(*settings)).curves, unbroken.curves, 1e-6)
    without = plain.train(make_config(), ALL_LINEAR)
    assert unbroken.curve("loss")[-1] != pytest.approx(without["loss"][-1], abs=1e-4)


def test_long_rows_do_not_change_the_rotary_embedding_of_short_ones(
    make_config, train_on_gloo, tmp_path
):
    rope = {"rope_type": "longrope", "rope_theta": 10000.0, "original_max_position_embeddings": 45}
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 4.0}
    config = make_config(
        f"model.path={make_model(tmp_path / 'model', 'llama', rope_parameters=rope | factors)}"
    )
    assert_same_curves(
        train_on_gloo(config).curves, plain.train(config, {"target_modules": "all-linear"})
    )
