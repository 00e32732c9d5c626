import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from orchestrator.config.keys import lookup
from orchestrator.errors import InputError

LEAST = "--model acme/base --use_hf --dataset data/chats.jsonl --max_length 512"
needs_swift = pytest.mark.skipif(find_spec("swift") is None, reason="ms-swift is not installed")
SCRIPT = """#!/bin/bash
set -euo pipefail
gpus=4
ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/.."
export NCCL_IB_HCA=mlx5_0

NPROC_PER_NODE=$gpus \\
swift sft \\
    --model "${MODEL:-acme/base}" --use_hf true \\
    --train_type lora --target_modules q_proj v_proj \\
    --dataset "$ROOT/data/chats.jsonl#40" \\
              'acme/logs:eu/us#5' \\
    --val-dataset=ms::acme/held \\
    --columns '{"ticket": "query", "fix": "response"}' \\
    --system 'Be brief. # Really.' \\
    --gradient_accumulation_steps $(expr 24 / $gpus) \\
    --deepspeed zero2_offload \\
    --output_dir out/$(date +%s) $EXTRA \\
    "$@" 2>&1 | tee log
swift infer --adapters out
"""


def test_a_script(imported, project):
    result = imported(SCRIPT, "run.sh")
    config, parallel = result.config, result.config.parallel
    assert [source.model_dump(exclude_none=True) for source in config.data.train] == [
        {"path": project / "data/chats.jsonl", "sample": 40},
        {"hub": "acme/logs", "subset": "eu", "sample": 2},
        {"hub": "acme/logs", "subset": "us", "sample": 3},
    ]
    assert (config.data.columns.prompt, config.data.columns.response) == ("ticket", "fix")
    assert config.lora.targets == ["q_proj", "v_proj"]
    assert (config.train.global_batch, parallel.workers) == (24, 4)
    assert (parallel.zero, parallel.offload_optimizer, parallel.offload_parameters) == (
        2,
        "cpu",
        None,
    )
    assert config.env == {"NCCL_IB_HCA": "mlx5_0"}
    assert config.data.system == "Be brief. # Really."
    for said in ("13: val_dataset", "18: $EXTRA", "19: the arg", "20: `swift infer`"):
        assert f"run.sh:{said}" in result.lost
    assert "$MODEL is not set in the script" in result.report
    assert "run.sh:18: output_dir" in result.report


def declared(*files):
    """The plain defaults of ms-swift's dataclasses. Importing them would take many seconds."""
    folder = Path(find_spec("swift").origin).parent
    text = "".join((folder / file).read_text() for file in files)
    found = re.findall(r"(?m)^    (\w+): .* = ([\d.e-]+|'\w+')$", text)
    return {key: value.strip("'") if "'" in value else float(value) for key, value in found}


@needs_swift
@pytest.mark.parametrize(
    ("command", "files", "keys"),
    [
        (
            "swift sft",
            ("trainers/arguments.py", "arguments/tuner_args.py"),
            {
                "per_device_train_batch_size": "train.micro_batch",
                "lr_scheduler_type": "train.schedule",
            },
        ),
        (
            "megatron sft --train_iters 9 --tuner_type lora",
            ("megatron/arguments/megatron_args.py",),
            {"global_batch_size": "train.global_batch", "lr_decay_style": "train.schedule"},
        ),
    ],
)
def test_an_absent_key_means_their_default(imported, command, files, keys):
    theirs, config = declared(*files), imported(f"{command} {LEAST}", "run.sh").config
    keys |= {f"lora_{name}": f"lora.{name}" for name in ("rank", "alpha", "dropout")}
    for key, ours in (keys | {"weight_decay": "train.weight_decay"}).items():
        assert lookup(config.model_dump(), ours) == theirs[key], key
    assert config.train.betas[1] == theirs["adam_beta2"]
    assert (config.train.lr, config.train.warmup, config.train.patience) == (1e-4, 0, None)
    assert (config.data.overlong, config.data.skip_bad_rows) == ("drop", False)


@pytest.mark.parametrize(
    ("before", "flags", "workers", "rows"),
    [
        ("", "", 1, 16),
        ("NPROC_PER_NODE=3", "", 3, 18),
        ("NPROC_PER_NODE=8 NNODES=2", "--per_device_train_batch_size 2", 16, 32),
        ("CUDA_VISIBLE_DEVICES=0,1", "--gradient_accumulation_steps 4", 1, 4),
        (
            "env NPROC_PER_NODE=8",
            "--sequence_parallel_size 4 --gradient_accumulation_steps 3",
            8,
            6,
        ),
        ("", """--use_ray true --device_groups '{"a": {"ranks": "list(range(2, 6))"}}'""", 4, 16),
    ],
)
def test_the_global_batch(imported, before, flags, workers, rows):
    config = imported(f"{before} swift sft {LEAST} {flags}", "run.sh").config
    assert (config.parallel.workers, config.train.global_batch) == (workers, rows)


def test_megatron_from_yaml(imported):
    result = imported(
        "ENV: {NPROC_PER_NODE: 16, NCCL_DEBUG: INFO}\nmodel: acme/moe\nuse_hf: true\n"
        "dataset: [data/chats.jsonl]\ntuner_type: lora\ntarget_modules: [linear_qkv, all-router]\n"
        "pipeline_model_parallel_size: 2\nexpert_model_parallel_size: 8\n"
        "pipeline_model_parallel_layout: Et*22|t*21L\nglobal_batch_size: 32\nnum_train_epochs: 2\n"
        "lr: 2e-4\nmin_lr: 1e-5\nlr_warmup_fraction: 0.05\nmoe_permute_fusion: true\n"
        "recompute_granularity: full\nrecompute_method: uniform\nrecompute_num_layers: 1\n"
        "loss_scale: last_round\ntemplate: qwen3\n"
    )
    config, parallel, train = result.config, result.config.parallel, result.config.train
    assert (parallel.engine, parallel.workers, parallel.pp, parallel.ep) == ("megatron", 16, 2, 8)
    assert (parallel.layout, parallel.megatron) == ("Et*22|t*21L", {"moe_permute_fusion": True})
    assert (train.global_batch, train.epochs, train.lr, train.warmup) == (32, 2, 2e-4, 0.05)
    assert (train.recompute, config.data.train_on, config.model.template) == (True, "last", "qwen3")
    assert config.lora.targets == ["q_proj", "k_proj", "v_proj"]
    assert config.env == {"NCCL_DEBUG": "INFO"}
    assert re.findall(r"job.yaml:\d+: (\w+)", result.lost) == ["target_modules"]
    assert train.min_lr_ratio == pytest.approx(0.05)


def test_a_local_model_and_registered_datasets(imported, project):
    (project / "base").mkdir()
    (project / "mine").mkdir()  # A registered name goes before a folder of that name.
    (project / "base/config.json").write_text("{}")
    described = [{"dataset_name": "mine", "dataset_path": "chats.jsonl", "columns": {"q": "query"}}]
    (project / "data/sets.json").write_text(json.dumps(described))
    config = imported(
        "cd data\nswift sft --model ../base --tuner_type full --dataset mine "
        "--custom_dataset_info sets.json --fsdp fsdp2",
        "run.sh",
    ).config
    assert config.model.path == str(project / "base")
    assert "max_length" not in config.data.model_fields_set
    assert (config.lora, config.train.lr, config.parallel.engine) == (None, 1e-5, "fsdp")
    (source,) = config.data.train
    assert (source.path, source.columns.prompt) == (project / "data/chats.jsonl", "q")


@needs_swift
def test_modelscope_ids_become_those_of_hugging_face(imported):
    config = imported(
        "swift sft --model LLM-Research/Meta-Llama-3-8B-Instruct "
        "--dataset AI-ModelScope/alpaca-gpt4-data-en swift/self-cognition "
        "AI-ModelScope/DISC-Law-SFT",
        "run.sh",
    ).config
    assert config.model.path == "meta-llama/Meta-Llama-3-8B-Instruct"
    assert [s.hub for s in config.data.train] == [
        "vicgalle/alpaca-gpt4",
        "modelscope/self-cognition",
        "ShengbinYue/DISC-Law-SFT",
    ]


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        (f"swift rlhf --rlhf_type grpo {LEAST}", "run.sh:1: rlhf_type is grpo"),
        (f"megatron pt {LEAST}", "runs `megatron pt`"),
        (f"swift sft {LEAST} --task_type embedding", "task_type is embedding"),
        (f"swift sft {LEAST} --tuner_type adalora", "tuner_type is adalora"),
        (f"megatron sft {LEAST}", "num_train_epochs is missing"),
        (f"swift sft {LEAST} --learning_rate $LR", r"learning_rate depends on \$LR, which"),
        (f"swift sft {LEAST} --learning_rate", "learning_rate should have one value"),
        (f"swift sft {LEAST} \\ \n --seed 1", "run.sh:2: this flag never reaches"),
        (f"swift sft {LEAST} \\\n # --a \\\n --seed 1", "run.sh:3: this flag never reaches"),
        ("echo swift sft --model a", "holds no `llamafactory-cli train`"),
    ],
    ids=range(10),
)
def test_refusals(imported, script, problem):
    with pytest.raises(InputError, match=problem):
        imported(script, "run.sh")


@needs_swift
def test_subsets_get_the_names_that_the_hub_has(imported):
    given = "swift/self-cognition:empty_think#9 DAMO_NLP/jd:cls modelscope/gsm8k swift/sharegpt:all"
    train = imported(f"swift sft --model acme/base --dataset {given}", "run.sh").config.data.train
    assert (train[0].hub, train[0].sample) == ("modelscope/self-cognition", 9)
    assert [source.subset for source in train[:4]] == [None, None, "main", "common-zh"]


def test_placeholders_that_ms_swift_would_fill_are_not_trained(imported):
    flags = "--dataset self-cognition#9 --model_name bot --model_author me"
    result = imported(f"swift sft --model acme/base {flags}", "run.sh")
    (source,) = result.config.data.train
    assert (source.hub, source.path.name) == (None, "self-cognition.jsonl")
    assert f"as {source.path}, with {{{{NAME}}}}" in result.lost


def test_a_subset_of_a_local_folder_is_its_subfolder(imported, project):
    (project / "data/en").mkdir()
    config = imported("swift sft --model acme/base --dataset data:en", "run.sh").config
    assert config.data.train == [project / "data/en"]
    with pytest.raises(InputError, match="subset de, which is no folder"):
        imported("swift sft --model acme/base --dataset data:de", "run.sh")


def test_rlhf_is_dpo_unless_it_says_otherwise(imported):
    result = imported(
        f"swift rlhf {LEAST} --adapters acme/sft --ref_adapters acme/sft --rpo_alpha 1", "run.sh"
    )
    config = result.config
    assert (config.train.objective, config.train.beta, config.model.adapter) == (
        "dpo",
        0.1,
        "acme/sft",
    )
    assert "rpo_alpha" in result.report and "DPO's reference" not in result.report
    assert (
        imported(f"swift rlhf {LEAST} --rlhf_type orpo", "run.sh").config.train.objective == "orpo"
    )
