"""Mixtures of experts, and multimodal wrappers."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import plain
from tests.support.runs import assert_same_curves

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
SPREADS = {
    "ddp": ["parallel.workers=2", "train.recompute=true"],
    "zero3": ["parallel.workers=2", "parallel.engine=deepspeed", "parallel.zero=3"],
    "fsdp": ["parallel.workers=2", "parallel.engine=fsdp", "train.recompute=true"],
}


def test_all_linear_takes_every_expert_and_never_the_router(make_config, train_on_gloo):
    run = train_on_gloo(make_config("train.steps=3", kind="qwen3_moe"))
    assert run.record["setup"]["lora_modules"] == dict.fromkeys(ATTENTION + EXPERTS, 2)
    names = load_file(run.folder / "adapter" / "adapter_model.safetensors")
    assert not [name for name in names if ".gate." in name or "lm_head" in name]
    assert all(1 <= load <= 2 for load in run.curve("expert_load_max"))
    assert len(run.curve("experts_idle")) == 3


def test_expert_load_is_the_routers_own_count_on_any_number_of_workers(make_config, train_on_gloo):
    config = make_config(
        "train.global_batch=17",
        "train.steps=1",
        "train.warmup=0",
        "parallel.workers=3",
        kind="qwen3_moe",
    )
    model = plain.load_base(config.model.path)
    counts = torch.zeros(2, 4)
    for tokens, _ in plain.encoded(config.model.path, config.data.train[0]):
        for layer, logits in enumerate(
            model(tokens[None, :-1], output_router_logits=True).router_logits
        ):
            counts[layer] += logits.topk(2).indices.flatten().bincount(minlength=4)
    busiest = (counts.amax(1) / counts.mean(1)).max().item()
    assert train_on_gloo(config).curve("expert_load_max") == pytest.approx([busiest])


@pytest.mark.parametrize(
    ("spread", "full"),
    [("ddp", False), ("zero3", False), ("fsdp", False), ("zero3", True), ("fsdp", True)],
)
def test_a_trained_router_gets_its_balancing_loss(make_config, train_on_gloo, spread, full):
    method = ["lora=null", "train.eps=1e-6"] if full else ["lora.targets=attention"]
    router = ["train.router=true", "train.router_balance=0.5"]
    run = train_on_gloo(config := make_config(*router, *method, *SPREADS[spread], kind="qwen3_moe"))
    lora = None if full else {"target_modules": ATTENTION, "modules_to_save": ["gate"]}
    assert_same_curves(run.curves, plain.train(config, lora, balance=0.5))
    assert len(run.curve("balance_loss")) == 6
    plain.assert_delivers_its_best(run)


@pytest.mark.parametrize("kind", ["granitemoe", "gpt_oss"])
def test_expert_lora_in_other_layouts(make_config, train_on_gloo, kind):
    """gpt-oss keeps its experts transposed, interleaved and with biases."""
    run = train_on_gloo(config := make_config("lora.targets=experts", *SPREADS["zero3"], kind=kind))
    assert_same_curves(
        run.curves, plain.train(config, {"target_modules": [], "target_parameters": EXPERTS})
    )
    plain.assert_delivers_its_best(run)


@pytest.mark.parametrize("kind", ["qwen2_moe", "qwen3_5_moe"])
def test_shared_experts_are_adapted_and_load_in_stock_peft(
    make_config, train_on_gloo, data_files, kind
):
    test = [f"data.test={data_files['test']}", "blind_test.max_new_tokens=2", "train.steps=3"]
    run = train_on_gloo(make_config("lora.dropout=0.1", *test, *SPREADS["fsdp"], kind=kind))
    covered = run.record["setup"]["lora_modules"]
    assert {covered[name] for name in ["gate_proj", "up_proj", "down_proj", *EXPERTS]} == {2}
    assert run.record["best"]["step"] > 0
    plain.assert_delivers_its_best(run)


def test_a_multimodal_model_trains_its_text_part_whole(make_config, train_on_gloo):
    config = make_config("lora=null", "train.eps=1e-6", *SPREADS["zero3"], kind="qwen3_5")
    assert any("visual" in name for name in load_file(f"{config.model.path}/model.safetensors"))
    run = train_on_gloo(config)
    assert_same_curves(run.curves, plain.train(config, None))
    plain.assert_delivers_its_best(run)


@pytest.mark.parametrize("spread", ["zero3", "fsdp"])
def test_deepseek_v4_trains_sharded(make_config, train_on_gloo, spread):
    run = train_on_gloo(
        config := make_config("lora.targets=experts", *SPREADS[spread], kind="deepseek_v4")
    )
    assert_same_curves(
        run.curves, plain.train(config, {"target_modules": [], "target_parameters": EXPERTS})
    )
    plain.assert_delivers_its_best(run)
