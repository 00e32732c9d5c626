import json
from dataclasses import fields

import pytest

from orchestrator.config.keys import lookup
from orchestrator.errors import InputError

LEAST = "model_name_or_path: acme/base\ndataset: faults\n"
ZERO_3 = {
    "train_batch_size": "auto",
    "gradient_clipping": 1.0,
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none", "pin_memory": True},
        "reduce_bucket_size": "auto",
        "sub_group_size": 1e9,
    },
}


def test_an_absent_key_means_their_default(imported, project):
    from transformers import TrainingArguments

    theirs = {field.name: field.default for field in fields(TrainingArguments)}
    result = imported(LEAST)
    train, lora = result.config.train, result.config.lora
    assert train.model_dump(
        exclude={
            "keep_checkpoints",
            "router",
            "save_minutes",
            "objective",
            "beta",
            "decay",
            "min_lr_ratio",
            "on_prompts",
            "optimizer",
        },
        exclude_none=True,
    ) == {
        "epochs": theirs["num_train_epochs"],
        "global_batch": theirs["per_device_train_batch_size"],
        "micro_batch": theirs["per_device_train_batch_size"],
        "lr": theirs["learning_rate"],
        "schedule": theirs["lr_scheduler_type"],
        "warmup": theirs["warmup_steps"],
        "weight_decay": theirs["weight_decay"],
        "betas": (theirs["adam_beta1"], theirs["adam_beta2"]),
        "eps": theirs["adam_epsilon"],
        "max_grad_norm": theirs["max_grad_norm"],
    }
    assert (lora.rank, lora.alpha, lora.dropout, lora.targets) == (8, 16, 0, ["all-linear"])
    assert result.config.data.train[0].path == project / "data/faults.json"
    assert "Workers: 1 is assumed" in result.report
    assert "holds out 5%" in result.report
    assert not result.lost


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("lora_rank: 32", {"lora.alpha": 64}),
        ("lora_target: q_proj, v_proj", {"lora.targets": ["q_proj", "v_proj"]}),
        ("additional_target: lm_head", {"lora.modules_to_save": ["lm_head"]}),
        ("finetuning_type: full", {"lora": None}),
        ("finetuning_type: full\nmoe_aux_loss_coef: 0.01", {"train.router_balance": 0.01}),
        (
            "quantization_bit: 4\nbf16: true",
            {"model.quantize": "nf4", "model.quantize_experts": False, "model.dtype": "bfloat16"},
        ),
        ("max_steps: 50\nnum_train_epochs: 2", {"train.steps": 50, "train.epochs": None}),
        ("warmup_steps: 7\nwarmup_ratio: 0.1", {"train.warmup": 7}),
        ("lr_scheduler_type: constant\nwarmup_steps: 7", {"train.warmup": 0}),
        ("max_grad_norm: 0", {"train.max_grad_norm": None}),
        ("val_size: 0.2\nmask_history: true", {"data.validation_fraction": 0.2}),
        ("mask_history: true", {"data.train_on": "last"}),
        ("enable_thinking: false", {"model.template_args": {"enable_thinking": False}}),
        ("eval_strategy: steps\neval_steps: 20\nsave_steps: 90", {"train.eval_every": 20}),
        ("early_stopping_steps: 2", {"train.patience": 2}),
        ("ray_num_workers: 4", {"parallel.workers": 4, "train.global_batch": 32}),
        ("fsdp: hybrid_shard auto_wrap", {"parallel.engine": "fsdp", "parallel.hybrid": True}),
        ("use_swanlab: true\nswanlab_mode: local", {"tracking.swanlab": "local"}),
        ("pipeline_model_parallel_size: 2", {"parallel.workers": 2, "train.global_batch": 8}),
        ("run_name: 1e3", {"name": "1e3"}),
    ],
)
def test_keys_that_carry_over(imported, theirs, ours):
    result = imported(LEAST + theirs)
    assert {key: lookup(result.config.model_dump(), key) for key in ours} == ours
    assert not result.lost


@pytest.mark.parametrize(
    "line",
    [
        "pissa_init: true",
        "packing: true",
        "template: vicuna",
        "quantization_bit: 8",
        "double_quantization: false",
        "lr_scheduler_type: inverse_sqrt",
        "optim: adafactor",
        "val_size: 100",
        "lora_target: q_proj,lm_head",
        "resume_from_checkpoint: saves/earlier",
        "report_to: comet_ml",
        "lerning_rate: 1e-3",
    ],
)
def test_keys_that_do_not_are_listed_with_their_line(imported, line):
    result = imported(f"{LEAST}{line}\nplot_loss: true\nuse_galore: false\n")
    assert f"job.yaml:3: {line.partition(':')[0]}: " in result.lost
    assert len(result.lost.strip().splitlines()) == 1
    assert result.report.endswith("plot_loss, use_galore")


def test_datasets(imported, project):
    result = imported(
        "model_name_or_path: acme/base\ndataset: chats, tickets\neval_dataset: spoken\n"
        "max_samples: 50\nmix_strategy: interleave_over\ninterleave_probs: 0.25,0.75\n"
    )
    assert [source.model_dump(exclude_none=True) for source in result.config.data.train] == [
        {"path": project / "data/chats.jsonl", "format": "sharegpt", "sample": 30, "weight": 0.25},
        {
            **{"hub": "acme/tickets", "subset": "2025", "split": "closed", "format": "alpaca"},
            **{"rows": 50, "weight": 0.75},
            "columns": {"prompt": "subject", "input": "body", "response": "fix"},
        },
    ]
    assert result.config.data.validation[0].rows == 50
    assert "spoken.tags.user_tag" in result.lost


def test_a_catalogue_on_the_hub_is_not_fetched(imported):
    result = imported(LEAST + "dataset_dir: REMOTE:acme/sets")
    assert "importing downloads nothing" in result.lost


def test_deepspeed_json(imported, project):
    (project / "ds.json").write_text(json.dumps(ZERO_3))
    result = imported(LEAST + "deepspeed: ds.json\nbf16: true", workers=2)
    parallel = result.config.parallel
    assert (parallel.engine, parallel.zero, parallel.workers) == ("deepspeed", 3, 2)
    assert (parallel.offload_optimizer, parallel.offload_parameters) == ("cpu", None)
    assert parallel.deepspeed == {
        "zero_optimization": {"offload_optimizer": {"pin_memory": True}, "sub_group_size": 1e9}
    }
    assert not result.lost

    assert (
        "gradient_clipping: differs"
        in imported(LEAST + "deepspeed: ds.json\nmax_grad_norm: 2").lost
    )
    quantized = imported(LEAST + "deepspeed: ds.json\nquantization_bit: 4")
    assert quantized.config.parallel.engine == "fsdp"
    assert "FSDP2 stands in" in quantized.lost
    plain = imported(LEAST + "deepspeed: {zero_optimization: {stage: 0, overlap_comm: true}}")
    assert plain.config.parallel.engine == "ddp"


@pytest.mark.parametrize(
    ("command", "workers", "engine"),
    [
        ("llamafactory-cli train", 5, "ddp"),
        ("CUDA_VISIBLE_DEVICES=0,1,2 lmf train", 3, "ddp"),
        ("FORCE_TORCHRUN=1 NNODES=2 NPROC_PER_NODE=4 llamafactory-cli train", 8, "ddp"),
        ("NNODES=$WORLD NPROC_PER_NODE=4 llamafactory-cli train", 5, "ddp"),
        ("nohup torchrun --nnodes=3 --nproc-per-node 2 src/train.py", 6, "ddp"),
        ("deepspeed --include a:0,1@b:0,1 src/train.py", 4, "ddp"),
        ("accelerate launch --config_file fsdp.yaml src/train.py", 16, "fsdp"),
        ("accelerate launch --num_processes 2 --config_file fsdp.yaml src/train.py", 2, "fsdp"),
        ("accelerate launch --config_file zero.yaml src/train.py", 5, "deepspeed"),
    ],
)
def test_launchers(imported, project, command, workers, engine):
    (project / "sft.yaml").write_text(LEAST + "learning_rate: 1\ngradient_accumulation_steps: 3")
    (project / "fsdp.yaml").write_text("distributed_type: FSDP\nnum_machines: 2\nnum_processes: 16")
    (project / "zero.yaml").write_text(
        "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3, offload_param_device: cpu}"
    )
    config = imported(f"{command} sft.yaml learning_rate=2e-4", "run.sh", workers=5).config
    assert (config.parallel.workers, config.parallel.engine) == (workers, engine)
    assert (config.train.global_batch, config.train.lr) == (8 * 3 * workers, 2e-4)


def test_the_rewritten_trainer(imported, project):
    (project / "sets.yaml").write_text("a: {path: data/faults.json, source: local, size: 9}")
    config = imported(
        "model: acme/base\ntrain_dataset: sets.yaml\nmicro_batch_size: 2\n"
        "peft_config: {name: lora, r: 4}\ndist_config: {name: fsdp2}\n"
        "quant_config: {name: bnb, quantization_bit: 4}",
        workers=3,
    ).config
    assert (config.lora.rank, config.lora.alpha, config.lora.dropout) == (4, 16, 0.05)
    train = config.train
    assert (train.global_batch, train.schedule, train.weight_decay) == (6, "constant", 0.01)
    assert (config.parallel.engine, config.model.quantize) == ("fsdp", "nf4")
    assert (config.data.train[0].path, config.data.train[0].rows) == (
        project / "data/faults.json",
        9,
    )


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        *((f"stage: {stage}", f"job.yaml:1: stage is {stage} ") for stage in ("pt", "rm", "kto")),
        ("stage: dpo", "ranking marks preference data, and should be true"),
        ("stage: dpo\npref_loss: simpo", "pref_loss is simpo"),
        ("adapter_name_or_path: a,b", "is merged into the base by this job"),
        ("finetuning_type: freeze", "finetuning_type is freeze"),
        ("export_dir: merged", "this config exports"),
        ("do_predict: true", "this config predicts"),
        ("eval_dataset: absent", "names absent, which .*dataset_info.json lacks"),
        ("eval_dataset: pairs", "preference data"),
        ("eval_dataset: photos", "text only"),
        ("eval_dataset: prose", "pretraining data"),
        ("eval_dataset: scripted", "script_url is not read"),
        ("dataset_dir: nowhere", "needs nowhere/dataset_info.json"),
        ("deepspeed: absent.json", "job.yaml:1: deepspeed needs absent.json"),
        ("learning_rate: 1,5e-4", "job.yaml:1: learning_rate should be a number"),
        ("lora_rank: 2.5", "whole number"),
        ("bf16: perhaps", "true or false"),
        ("lora_dropout: 3", "lora.dropout should be less than 1"),
    ],
)
def test_refusals(imported, line, problem):
    with pytest.raises(InputError, match=problem):
        imported(f"{line}\n{LEAST}")


@pytest.mark.parametrize(("loss", "objective"), [("sigmoid", "dpo"), ("orpo", "orpo")])
def test_preferences_from_an_adapter(imported, project, loss, objective):
    keys = f"stage: dpo\npref_loss: {loss}\npref_beta: 0.2\nadapter_name_or_path: ./sft\nlora_rank: 4\n"
    (project / "sft").mkdir()
    result = imported(LEAST.replace("faults", "pairs") + keys)
    config = result.config
    assert (config.train.objective, config.train.beta) == (objective, 0.2)
    assert config.model.adapter == str(project / "sft") and config.unset(["lora.rank"])
    assert ("DPO's reference is the adapter" in result.report) == (objective == "dpo")
