"""The everyday training keys, against the libraries that people know them from."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from orchestrator import InputError
from orchestrator.workflows.export import export_run
from orchestrator.workflows.report import write_report
from tests.support import plain, recipes
from tests.support.runs import assert_same_curves
from tests.support.shipping import stock_model
from tests.support.tiny import read_jsonl

DORA, PLUS, NOISE = "lora.dora=true", "lora.plus_ratio=4", "train.neftune_alpha=5"
PROMPTS, EIGHT_BIT = "train.on_prompts=true", "train.optimizer=adamw_8bit"
# The rows hold these, so they are trained as inputs and as answers.
TOKENS = "model.special_tokens=[' disk full', ' red red', '<|im_end|>']"
YARN, FULL = "model.rope_scaling={factor: 4}", ["lora=null", "train.eps=1e-6"]
ZERO3, FSDP = "engine: deepspeed, zero: 3, workers: 2", "engine: fsdp, workers: 2"


@torch.no_grad()
def val_loss(model, tokenizer, config):
    rows = [plain.encode(tokenizer, row) for row in read_jsonl(config.data.validation[0])]
    return plain.mean_loss(model.eval(), rows).item()


@pytest.mark.parametrize(
    ("kind", "parallel", "keys"),
    [
        ("llama", "workers: 1", [DORA, YARN]),
        ("qwen3", ZERO3, [DORA, PLUS, TOKENS]),
        ("llama", FSDP, [DORA, NOISE, "model.quantize=nf4"]),
        ("llama", "workers: 2", [TOKENS, NOISE, PROMPTS, PLUS]),
        ("llama", ZERO3, [TOKENS, NOISE, "model.rope_scaling={type: linear, factor: 2}"]),
        ("qwen3", "engine: fsdp, cp: 2", [TOKENS, NOISE, PROMPTS]),
        ("llama", FSDP, [EIGHT_BIT, "lora.rank=64", PLUS, "train.lr=1e-3", "train.eps=1e-5"]),
        ("llama", "workers: 2", [EIGHT_BIT, TOKENS, *FULL]),
    ],
)
def test_an_interrupted_run_has_the_stock_curve_and_ships_what_it_trained(
    make_config, train_on_gloo, tmp_path, kind, parallel, keys
):
    config = make_config(f"parallel={{{parallel}}}", *keys, kind=kind)
    train_on_gloo(config, pause_at=2)
    run = train_on_gloo(config)
    assert_same_curves(run.curves, recipes.curves(config))
    best = pytest.approx(run.record["best"]["val_loss"], abs=1e-4)
    if config.lora:
        base, tokenizer = recipes.base_of(config)
        assert (
            val_loss(PeftModel.from_pretrained(base, run.folder / "adapter"), tokenizer, config)
            == best
        )
    export_run(run.folder, (), merge=True, to=(merged := tmp_path / "merged"))
    assert val_loss(stock_model(merged), AutoTokenizer.from_pretrained(merged), config) == best


def test_the_cards_code_the_blind_test_and_a_second_stage_get_the_amended_base(
    make_config, train_on_gloo, data_files
):
    test = f"data.test={data_files['test']}", "blind_test.max_new_tokens=4"
    run = train_on_gloo(config := make_config("name=first", DORA, TOKENS, YARN, *test))
    export_run(run.folder, ())
    code = (run.folder / "export/README.md").read_text().split("```")[1].removeprefix("python")
    exec(code, names := {"BASE": config.model.path, "FOLDER": run.folder / "export"})
    model, tokenizer = names["model"], names["tokenizer"]
    best = pytest.approx(run.record["best"]["val_loss"], abs=1e-5)
    assert val_loss(model, tokenizer, config) == best
    for line in run.predictions:
        ids = tokenizer.apply_chat_template(
            line["prompt"], add_generation_prompt=True, return_tensors="pt"
        )
        answer = model.generate(**ids, max_new_tokens=4, do_sample=False)[
            0, ids["input_ids"].shape[1] :
        ]
        assert line["adapter"] == tokenizer.decode(answer).removesuffix("<|im_end|>")
    for name, start in (("of-run", run.folder), ("of-export", run.folder / "export")):
        second = make_config(f"name={name}", "lora={}", f"model.adapter={start}")
        assert train_on_gloo(second, pause_at=1).curve("val_loss")[0] == best


def test_validation_each_epoch(make_config, train_on_gloo):
    run = train_on_gloo(make_config("train.eval_every=epoch", "train.steps=11"))
    assert run.steps_with("val_loss") == [0, 5, 10, 11]


def test_without_validation_every_row_is_trained_on_and_the_last_step_is_the_result(
    make_config, train_on_gloo
):
    run = train_on_gloo(make_config("train.eval_every=never", "data.validation=null"))
    expected = plain.train(make_config(), {"target_modules": "all-linear"})
    assert run.curve("loss") == pytest.approx(expected["loss"], abs=1e-4)
    assert (run.steps_with("val_loss"), run.record["best"]["step"]) == ([0, 6], 6)
    write_report(run.folder)
    assert "There is no validation" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("kind", "keys", "told"),
    [
        ("llama", [EIGHT_BIT, "parallel.engine=deepspeed"], "train.optimizer.*blocks"),
        ("llama", [EIGHT_BIT, "parallel.engine=fsdp", "lora=null"], "train.optimizer.*blocks"),
        ("llama", [DORA, "parallel.engine=megatron"], "lora.dora"),
        ("llama", [NOISE, "parallel.engine=megatron"], "train.neftune_alpha"),
        ("qwen3_moe", [DORA], "lora.dora.*lora.targets=attention"),
        ("gpt2", [YARN], "model.rope_scaling.*has no one RoPE"),
        ("llama", ["model.rope_scaling={type: dynamic, factor: 2}"], "yarn or linear"),
        ("qwen3", [TOKENS, "lora.modules_to_save=lm_head"], "add embed_tokens too"),
    ],
)
def test_what_cannot_keep_one_result_is_refused(make_config, train_on_gloo, kind, keys, told):
    with pytest.raises(InputError, match=told):
        train_on_gloo(make_config(*keys, kind=kind))
