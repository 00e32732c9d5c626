"""Every engine and method against one plain loop, and checkpoints that move between them."""

import json
import os

import pytest

from tests.support import plain
from tests.support.runs import assert_same_curves

ENGINES = {
    "ddp": ["parallel.engine=ddp"],
    "zero1": ["parallel.engine=deepspeed", "parallel.zero=1"],
    "zero2": ["parallel.engine=deepspeed", "parallel.zero=2"],
    "zero3": ["parallel.engine=deepspeed", "parallel.zero=3"],
    "fsdp": ["parallel.engine=fsdp"],
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = {
    "qwen3": {"target_modules": "all-linear"},
    "qwen3_moe": {"target_modules": ATTENTION, "target_parameters": ["gate_up_proj", "down_proj"]},
}
# Ours, and what the plain loop adds to TARGETS.
METHODS = {
    "lora": ([], {}),
    "saved": (
        ["lora.modules_to_save=[embed_tokens, lm_head, norm]", "lora.rslora=true"],
        {"modules_to_save": ["embed_tokens", "lm_head", "model.norm"], "use_rslora": True},
    ),
    "qlora": (["model.quantize=nf4"], {}),
    "full": (["lora=null", "train.weight_decay=0.1", "train.eps=1e-6"], None),
}


def expected_curves(config, kind, method):
    extra = METHODS[method][1]
    lora = None if extra is None else {**TARGETS[kind], **extra}
    return plain.train(config, lora, frozen=("mlp.gate.weight",))


# Each engine meets each method, on the model that makes it hardest: LoRA on experts, and a tied head
# that is trained. The tests below do the other model. ZeRO-3 refuses QLoRA.
MATRIX = [
    *(("qwen3_moe", engine, "lora") for engine in ENGINES),
    *(("qwen3", engine, method) for engine in ENGINES for method in ("saved", "full")),
    *(("qwen3", engine, "qlora") for engine in ("ddp", "zero1", "fsdp")),
    *(("qwen3_moe", engine, "qlora") for engine in ("zero2", "fsdp")),
]


@pytest.mark.parametrize(("kind", "engine", "method"), MATRIX)
def test_matrix(make_config, train_on_gloo, kind, engine, method):
    """One row at a time on 3 ranks: they have unequal numbers of batches, and at step 5 two have none."""
    spread = ["parallel.workers=3", "train.micro_batch=1"]
    config = make_config(*ENGINES[engine], *METHODS[method][0], *spread, kind=kind)
    run = train_on_gloo(config)
    assert_same_curves(run.curves, expected_curves(config, kind, method))
    assert run.record["best"]["step"] > 0
    plain.assert_delivers_its_best(run)


@pytest.mark.parametrize(("kind", "method"), [("qwen3", "lora"), ("qwen3_moe", "saved")])
def test_a_lora_run_moves_between_engines(make_config, train_on_gloo, kind, method):
    for engine, workers, pause_at in [("zero3", 2, 2), ("fsdp", 3, 4), ("ddp", 1, None)]:
        config = make_config(
            *ENGINES[engine], *METHODS[method][0], f"parallel.workers={workers}", kind=kind
        )
        run = train_on_gloo(config, pause_at=pause_at)
    assert [attempt["from_step"] for attempt in run.record["attempts"]] == [0, 2, 4]
    assert_same_curves(run.curves, expected_curves(config, kind, method))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_full_fine_tune_resumes_at_another_world_size(make_config, train_on_gloo, engine):
    for workers, pause_at in [(2, 3), (3, None)]:
        overrides = [*ENGINES[engine], *METHODS["full"][0], f"parallel.workers={workers}"]
        run = train_on_gloo(config := make_config(*overrides, kind="qwen3_moe"), pause_at=pause_at)
    assert_same_curves(run.curves, expected_curves(config, "qwen3_moe", "full"))
    plain.assert_delivers_its_best(run)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_hybrid_sharding_on_two_nodes_of_two(make_config, train_on_gloo, method):
    overrides = ["parallel.engine=fsdp", "parallel.hybrid=true", "parallel.workers=4"]
    config = make_config(*overrides, "train.micro_batch=1", *METHODS[method][0], kind="qwen3")
    train_on_gloo(config, local_size=2, pause_at=2)
    run = train_on_gloo(config, local_size=2)
    assert_same_curves(run.curves, expected_curves(config, "qwen3", method))


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("zero", [2, 3])
def test_deepspeed_offload(make_config, train_on_gloo, zero, method):
    keys = f"engine: deepspeed, zero: {zero}, workers: 2, offload_optimizer: cpu"
    overrides = [f"parallel={{{keys}}}", "train.micro_batch=1", *METHODS[method][0]]
    if zero == 3:
        overrides += ["parallel.offload_parameters=cpu", "train.recompute=true"]
    config = make_config(*overrides, kind="qwen3_moe")
    train_on_gloo(config, pause_at=2)
    assert_same_curves(train_on_gloo(config).curves, expected_curves(config, "qwen3_moe", method))


def test_a_users_deepspeed_json(make_config, train_on_gloo, tmp_path):
    options = {
        "train_batch_size": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
        "zero_optimization": {
            "stage": 3,
            "offload_param": {"device": "none"},
            "reduce_bucket_size": "auto",
            "stage3_param_persistence_threshold": 0,
        },
    }
    (path := tmp_path / "ds.json").write_text(json.dumps(options))
    overrides = ["parallel.engine=deepspeed", f"parallel.deepspeed={path}", "parallel.workers=2"]
    run = train_on_gloo(config := make_config(*overrides, kind="qwen3_moe"))
    assert run.record["config"]["parallel"]["zero"] == 3
    assert_same_curves(run.curves, expected_curves(config, "qwen3_moe", "lora"))


@pytest.mark.parametrize(
    ("engine", "dtype", "method"),
    [
        *((engine, "bfloat16", "lora") for engine in ("ddp", "fsdp", "zero3")),
        *((engine, "bfloat16", "full") for engine in ("fsdp", "zero2", "zero3")),
        *((engine, "float16", "lora") for engine in ("ddp", "zero2")),
    ],
)
def test_half_precision_follows_float32_across_a_resume(
    make_config, train_on_gloo, engine, dtype, method
):
    overrides = [*ENGINES[engine], *METHODS[method][0], "parallel.workers=2"]
    config = make_config(*overrides, f"model.dtype={dtype}", kind="qwen3")
    train_on_gloo(config, pause_at=2)
    run = train_on_gloo(config)
    assert run.record["setup"]["dtype"] == dtype
    assert run.record["setup"]["packed"]
    assert_same_curves(run.curves, expected_curves(config, "qwen3", method), tolerance=0.03)


@pytest.mark.parametrize(
    ("engine", "method"), [("ddp", "lora"), ("ddp", "full"), ("zero3", "lora"), ("fsdp", "full")]
)
def test_blind_answers_equal_stock_greedy_decoding(
    make_config, train_on_gloo, data_files, engine, method
):
    """5 prompts in batches of 2 on 2 ranks: in the last round one rank has none."""
    test = [f"data.test={data_files['test']}", "blind_test.batch=2", "blind_test.max_new_tokens=6"]
    short = ["train.steps=3", "train.lr=2e-2"]
    overrides = [*ENGINES[engine], *METHODS[method][0], *test, *short, "parallel.workers=2"]
    plain.assert_stock_answers(train_on_gloo(make_config(*overrides, kind="qwen3_moe")))


@pytest.mark.skipif(
    "RAYSFT_TEST_NVME" not in os.environ,
    reason="compiles DeepSpeed's I/O extension for minutes; install libaio's headers and set RAYSFT_TEST_NVME=1",
)
def test_nvme_offload(make_config, train_on_gloo, tiny_model, tmp_path):
    """DeepSpeed keeps anything under a few MiB in memory, so this model is larger."""
    model = tiny_model("llama", intermediate_size=8192)
    offload = f"offload_optimizer: nvme, offload_parameters: nvme, nvme_path: {tmp_path / 'nvme'}"
    buffers = "{zero_optimization: {offload_param: {buffer_size: 2000000, max_in_cpu: 0}}}"
    parallel = (
        f"parallel={{engine: deepspeed, zero: 3, workers: 2, {offload}, deepspeed: {buffers}}}"
    )
    config = make_config(f"model.path={model}", parallel)
    train_on_gloo(config, pause_at=2)
    run = train_on_gloo(config)
    assert any((tmp_path / "nvme").rglob("*.swp"))
    assert_same_curves(run.curves, plain.train(config, {"target_modules": "all-linear"}))


def test_zero3_keeps_the_curve_when_it_gathers_as_for_large_layers(make_config, train_on_gloo):
    one_by_one = "parallel.deepspeed={zero_optimization: {stage3_allgather_sequential: true}}"
    config = make_config(*ENGINES["zero3"], "parallel.workers=3", one_by_one, kind="qwen3_moe")
    assert_same_curves(train_on_gloo(config).curves, expected_curves(config, "qwen3_moe", "lora"))
