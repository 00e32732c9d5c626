"""Expert and context parallelism on FSDP2, against one worker or a plain loop."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from orchestrator import InputError
from orchestrator.planning.layout_rules import DIVISIBLE_ROWS
from tests.support import plain
from tests.support.gloo import run_on
from tests.support.runs import assert_same_curves
from tests.support.tiny import ARCHITECTURES, SIZES, chat, make_model, write_jsonl
from trainers.job import ModelSpec
from trainers.modeling.loading import load_model
from trainers.modeling.probe import choose_mode

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
EVERYWHERE = {"target_modules": ATTENTION, "target_parameters": EXPERTS}


def fsdp(workers, ep=1, cp=1):
    return f"parallel={{engine: fsdp, workers: {workers}, ep: {ep}, cp: {cp}}}"


LAYOUTS = {
    "ep2": [fsdp(2, ep=2)],
    "ep2-on-4": [fsdp(4, ep=2), "train.recompute=false", "train.micro_batch=1"],
    "cp2": [fsdp(2, cp=2), "train.recompute=false"],
    "both": [fsdp(4, ep=2, cp=2), "train.recompute=true"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_moe", "deepseek_v4"])
def test_each_layout_has_one_workers_curve(make_config, train_on_gloo, copy_of_run, kind, layout):
    run = train_on_gloo(make_config(*LAYOUTS[layout], kind=kind))
    alone = copy_of_run(make_config("name=alone", kind=kind))
    assert_same_curves(run.curves, alone.curves)
    assert run.curve("expert_load_max") == pytest.approx(alone.curve("expert_load_max"))
    assert run.record["setup"] | {"recompute": 0} == alone.record["setup"] | {"recompute": 0}
    assert run.record["setup"]["packed"] == (kind != "deepseek_v4")
    plain.assert_delivers_its_best(run)


def test_a_run_goes_on_at_another_ep_and_under_ddp(make_config, train_on_gloo):
    train_on_gloo(make_config(fsdp(2, ep=2), kind="qwen3_moe"), pause_at=2)
    train_on_gloo(make_config(fsdp(4, ep=4), kind="qwen3_moe"), pause_at=4)
    run = train_on_gloo(config := make_config("parallel.workers=2", kind="qwen3_moe"))
    assert [attempt["from_step"] for attempt in run.record["attempts"]] == [0, 2, 4]
    assert_same_curves(run.curves, plain.train(config, EVERYWHERE))


@pytest.mark.parametrize(
    ("full", "layout"), [(True, fsdp(4, ep=2, cp=2)), (True, fsdp(2, ep=2)), (False, fsdp(2, 2, 2))]
)
def test_a_trained_router_and_a_full_fine_tune(make_config, train_on_gloo, full, layout):
    method = ["lora=null", "train.eps=1e-6", "train.weight_decay=0.1"] if full else []
    config = make_config(
        "train.router=true", "train.router_balance=0.5", *method, layout, kind="qwen3_moe"
    )
    train_on_gloo(config, pause_at=3)
    run, lora = train_on_gloo(config), None if full else EVERYWHERE | {"modules_to_save": ["gate"]}
    assert_same_curves(run.curves, plain.train(config, lora, balance=0.5))
    plain.assert_delivers_its_best(run)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("llama", "lora.modules_to_save=lm_head"),
        ("gpt_oss", "lora.rank=4"),
        ("qwen3_5", "lora=null"),
    ],
)
def test_rows_are_divided_among_more_ranks_than_there_are_key_heads(
    make_config, train_on_gloo, tiny_model, kind, method
):
    """gpt-oss has sinks and a window. The last rank's stretch is often short, or has no label."""
    model = tiny_model(kind, linear_num_key_heads=4) if kind == "qwen3_5" else tiny_model(kind)
    keys = [f"model.path={model}", method, "train.eps=1e-6"]
    run = train_on_gloo(make_config(*keys, fsdp(4, cp=4)))
    assert_same_curves(run.curves, train_on_gloo(make_config(*keys, "name=alone")).curves)
    assert run.record["setup"]["packed"]


def probed_on_stretches(folder, _worker, ranks):
    model = load_model(ModelSpec(folder), torch.float32, ranks.device)
    return choose_mode(model, torch.float32, ranks.with_context(2), np.arange(3, 60), 64)[0]


@pytest.mark.parametrize("kind", DIVISIBLE_ROWS)
def test_each_allowed_architecture_gives_its_plain_losses_from_divided_rows(
    tiny_model, tmp_path, kind
):
    if kind in ARCHITECTURES or f"{kind}_text" in ARCHITECTURES:
        folder = tiny_model(kind)
    else:
        config = AutoConfig.for_model(kind, **SIZES)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder := tmp_path)
    assert run_on(2, partial(probed_on_stretches, folder)).packed == (kind != "deepseek_v4")


def test_a_rank_whose_experts_get_no_token_takes_part(make_config, train_on_gloo, tmp_path):
    file = make_model(tmp_path / "model", "deepseek_v4") / "model.safetensors"
    tensors = load_file(file)
    (table,) = (tensor for name, tensor in tensors.items() if name.endswith("tid2eid"))
    table[:] = torch.tensor([0, 1])
    save_file(tensors, file, {"format": "pt"})
    keys = [f"model.path={file.parent}", "train.recompute=true"]
    run = train_on_gloo(make_config(*keys, fsdp(2, ep=2)))
    assert min(run.curve("experts_idle")) >= 0.25
    assert_same_curves(run.curves, train_on_gloo(make_config(*keys, "name=alone")).curves)


@pytest.mark.parametrize("method", [["model.dtype=float16"], ["model.dtype=bfloat16", "lora=null"]])
def test_half_precision_follows_one_worker(make_config, train_on_gloo, tmp_path, method):
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat(f"pod {n}", "disk full") for n in range(9)])
    keys = [*method, f"data.train={rows}", "train.recompute=false"]
    run = train_on_gloo(make_config(*keys, fsdp(2, ep=2, cp=2), kind="qwen3_moe"))
    alone = train_on_gloo(make_config(*keys, "name=alone", kind="qwen3_moe"))
    assert run.curve("loss") == pytest.approx(alone.curve("loss"), abs=0.05)
    assert run.curve("grad_norm") == pytest.approx(alone.curve("grad_norm"), rel=0.1)
    assert run.curve("loss")[-1] < run.curve("loss")[0] - 0.2


@pytest.mark.parametrize(
    ("kind", "layout", "message"),
    [
        ("llama", fsdp(2, ep=2), "has no experts"),
        ("qwen3_moe", fsdp(3, ep=3), "does not divide the model's 4 experts. Use one of 1, 2, 4"),
        ("qwen3_moe", fsdp(3, ep=2), "3 is not a multiple .* Use 2 or 4"),
        ("qwen3_5", fsdp(4, cp=4), "4 and 2 heads. Use one of 1, 2"),
        ("gpt2", fsdp(2, cp=2), "the rows of gpt2 cannot be divided"),
        ("llama", "parallel.cp=2", "belongs to parallel.engine=fsdp or megatron"),
    ],
)
def test_a_layout_that_cannot_run_is_refused_before_a_worker_starts(
    make_config, train_on_gloo, kind, layout, message
):
    with pytest.raises(InputError, match=message):
        train_on_gloo(make_config(layout, kind=kind), new_pool=lambda *_, **__: pytest.fail())
