"""Training from an earlier stage, and training longer."""

import json
import shlex
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from orchestrator import InputError, load_config
from orchestrator.workflows.export import export_run
from orchestrator.workflows.report import write_report
from tests.support import pairs, plain
from tests.support.runs import assert_same_curves, evaluate_on_gloo
from tests.support.tiny import read_jsonl, uneven_rows, write_jsonl

UNSAID = "lora={}"


def assert_starts_at_the_best_of(second, first):
    assert second.curve("val_loss")[0] == pytest.approx(first.record["best"]["val_loss"], abs=1e-5)


@pytest.fixture
def first(make_config, copy_of_run):
    return copy_of_run(make_config("name=first"))


@pytest.mark.parametrize(
    ("kind", "keys", "parallel"),
    [
        (
            "llama",
            ["lora.modules_to_save=lm_head", "lora.rslora=true"],
            "engine: deepspeed, zero: 3, workers: 2",
        ),
        ("qwen3_moe", [], "engine: fsdp, ep: 2"),
        ("llama", ["model.quantize=nf4", "lora.targets=attention"], "engine: fsdp, workers: 2"),
    ],
)
def test_step_0_is_the_first_stages_best_on_another_engine(
    make_config, copy_of_run, train_on_gloo, kind, keys, parallel
):
    first = copy_of_run(make_config("name=first", *keys, kind=kind))
    config = make_config(
        UNSAID, f"model.adapter={first.folder}", f"parallel={{{parallel}}}", kind=kind
    )
    second = train_on_gloo(config)
    assert_starts_at_the_best_of(second, first)
    assert second.record["config"]["lora"] == first.record["config"]["lora"]
    plain.assert_delivers_its_best(second)


def test_a_second_stage_outlives_the_first_and_is_tested_against_it(
    first, make_config, train_on_gloo, data_files, tmp_path
):
    new, old = uneven_rows(9, 99), read_jsonl(data_files["train"])
    test = write_jsonl(tmp_path / "test.jsonl", [*read_jsonl(data_files["test"]), *old[:2]])
    keys = [f"data.train={write_jsonl(tmp_path / 'new.jsonl', new)}", f"data.test={test}"]
    config = make_config(
        UNSAID, *keys, f"model.adapter={first.folder}", "blind_test.max_new_tokens=4"
    )
    expected = plain.train(config, None, start=first.folder / "adapter")
    earlier = evaluate_on_gloo(
        first.folder, [f"data.test={data_files['test']}", "blind_test.max_new_tokens=4"]
    )
    train_on_gloo(config, pause_at=2)
    shutil.rmtree(first.folder)
    config = load_config(config, ["model={adapter: runs/first}"])
    second = train_on_gloo(config)
    assert_same_curves(second.curves, expected)
    for scores in (second.record["blind_test"], evaluate_on_gloo(second.folder)):
        assert (scores["rows"], scores["seen_rows"]) == (5, 2)
        assert scores["start"]["base"] == pytest.approx(earlier["adapter"], abs=1e-4)
    assert all("start" in line for line in second.predictions)
    write_report(second.folder)
    assert (
        "better than the adapter that it started from"
        in (second.folder / "report.html").read_text()
    )
    export_run(second.folder, ())
    step = first.record["best"]["step"]
    assert (
        f"Earlier stages: first (SFT, step {step})"
        in (second.folder / "export/README.md").read_text()
    )


def stock_adapter(base, folder, **options):
    torch.manual_seed(1)
    options = {"r": 3, "lora_alpha": 5, "init_lora_weights": False} | options
    get_peft_model(plain.load_base(base), LoraConfig(**options)).save_pretrained(folder)
    return folder


def test_a_stock_adapter_on_some_layers_names_its_base_and_trains_as_in_peft(
    make_config, train_on_gloo, tiny_model, tmp_path
):
    adapter = stock_adapter(
        tiny_model(), tmp_path / "stock", target_modules=r".*\.1\..*(q|up)_proj"
    )
    config = make_config(UNSAID, f"model={{adapter: {adapter}}}", "train.lr=3e-2")
    assert config.model.path == str(tiny_model())
    assert_same_curves(train_on_gloo(config).curves, plain.train(config, None, start=adapter))


def test_an_export_is_as_good_a_start_as_its_run(make_config, copy_of_run, train_on_gloo):
    first = copy_of_run(make_config("name=first", "lora.rslora=true"))
    export_run(first.folder, ())
    config = make_config("lora.rslora=true", f"model.adapter={first.folder / 'export'}")
    assert_starts_at_the_best_of(train_on_gloo(config, pause_at=1), first)


def test_what_conflicts_with_the_adapter_is_refused_by_its_key(
    first, make_config, train_on_gloo, tiny_model, tmp_path
):
    (template := tmp_path / "other.jinja").write_text(
        "the " + (first.folder / "adapter/chat_template.jinja").read_text()
    )
    uneven = stock_adapter(tiny_model(), tmp_path / "uneven", rank_pattern={"q_proj": 2})
    on_head = stock_adapter(tiny_model(), tmp_path / "head", target_modules=["q_proj", "lm_head"])
    for override, told in {
        "lora.rank=2": "lora.rank: is 2, and model.adapter has 4",
        "lora.alpha=9": "lora.alpha",
        "lora.targets=attention": "lora.targets",
        "lora.modules_to_save=lm_head": "lora.modules_to_save",
        f"model.template={template}": "model.template",
        f"model.path={tiny_model('qwen3')}": "model.path.*not the base of model.adapter",
        "parallel.engine=megatron": "Megatron has one A factor",
        f"model.adapter={uneven}": "rank_pattern",
        f"model.adapter={on_head}": "does not fit.*lm_head",
        f"model.adapter={tiny_model()}": "A whole model belongs in model.path",
    }.items():
        with pytest.raises(InputError, match=told):
            train_on_gloo(make_config(UNSAID, f"model.adapter={first.folder}", override))
    train_on_gloo(make_config(f"model.adapter={first.folder}"), pause_at=1)
    with pytest.raises(InputError, match=r"model\.adapter \(another adapter, or none"):
        train_on_gloo(make_config())


@pytest.mark.parametrize("keys", [[], ["lora=null"]])
def test_the_refusal_of_more_steps_gives_a_command_that_trains_on(
    make_config, copy_of_run, train_on_gloo, keys
):
    first = copy_of_run(config := make_config(*keys))
    with pytest.raises(InputError, match="has finished") as refusal:
        train_on_gloo(config := load_config(config, ["train.steps=9"]))
    second = train_on_gloo(load_config(config, shlex.split(str(refusal.value).splitlines()[1])))
    assert_starts_at_the_best_of(second, first)
    assert second.record["last_step"] == 3
    assert [stage["name"] for stage in second.record["lineage"]] == ["run"]


def test_with_a_constant_rate_more_steps_give_the_longer_runs_curve(make_config, train_on_gloo):
    keys = ["train.schedule=constant", "train.patience=null"]
    train_on_gloo(make_config(*keys, "train.steps=3", "train.warmup=0.3", "train.eval_every=3"))
    longer = make_config(*keys, "train.steps=9", "train.warmup=0.3")
    train_on_gloo(longer, pause_at=5)
    run = train_on_gloo(longer)
    expected = plain.train(make_config(*keys, "train.steps=9"), {"target_modules": "all-linear"})
    assert_same_curves(run.curves, expected)
    assert run.record["status"] == "finished"
    with pytest.raises(InputError, match=r"train\.steps \(9, now 6"):
        train_on_gloo(make_config(*keys, "train.warmup=0.3"))


def test_dpo_after_sft_has_that_adapter_for_its_reference_in_training_and_in_the_test(
    first, make_config, train_on_gloo, pair_data, tmp_path
):
    test = pairs.write_pairs(tmp_path / "test.jsonl", 11)
    keys = [UNSAID, "train.objective=dpo", f"data.test={test}", "blind_test.max_new_tokens=2"]
    config = make_config(*pair_data, *keys, f"model.adapter={first.folder}")
    second = train_on_gloo(config)
    assert_same_curves(second.curves, pairs.plain_curves(config))

    tokenizer = AutoTokenizer.from_pretrained(config.model.path)
    models = [plain.delivered_model(run) for run in (second, first)]
    rows = read_jsonl(test)
    for line in second.predictions:
        row = rows[int(line["source"].rpartition(":")[2]) - 1]
        (a, b), (c, d) = (
            [
                pairs.answer_log_probs(model, tokenizer, row, side).sum()
                for side in ("chosen", "rejected")
            ]
            for model in models
        )
        assert line["scores"]["adapter"]["reward_accuracy"] == (a - c > b - d)
    assert len(second.predictions) > 5
    assert second.record["blind_test"]["start"]["base"]["reward_accuracy"] == 0.5
    assert json.loads((second.folder / "start/adapter_config.json").read_text())["r"] == 4


def test_the_default_rate_follows_the_objective(make_config):
    config = make_config("train={objective: dpo}")
    changed = (["train.objective=sft"], [], ["lora=null"], ["train.lr=1e-4"])
    assert [load_config(config, keys).train.lr for keys in changed] == [1e-4, 1e-5, 1e-6, 1e-4]
