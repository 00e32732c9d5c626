"""What holds for every input, and the command from end to end."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator.config import yaml_text
from orchestrator.config.loading import load
from orchestrator.errors import InputError
from orchestrator.importers import translation
from orchestrator.importers.reading import job_of
from tests.support.cli import raysft

SECRET = "hunter2hunter2"
SOURCES = "".join(p.read_text() for p in sorted(Path(translation.__file__).parent.rglob("*.py")))
# Every word that the importer could be asking for, and so all of its keys.
KEYS = sorted(set(re.findall(r'"([A-Za-z]\w{1,40})"', SOURCES)))
BASES = [
    {"model_name_or_path": "a/b", "dataset": "c/d", "dataset_dir": "ONLINE"},
    {"model": "a/b", "train_dataset": "c/d"},
    {"model": "a/b", "dataset": "c/d", "use_hf": True},
    {"model": "a/b", "dataset": "c/d", "use_hf": True, "train_iters": 5},
]
SCALARS = st.one_of(
    st.sampled_from([None, True, False, 0, 1, 2, 4, -1, 0.5, 1e30, "", "lora", "full", "zero3"]),
    st.text(max_size=6),
)
VALUES = (
    SCALARS
    | st.lists(SCALARS, max_size=2)
    | st.dictionaries(st.sampled_from(KEYS), SCALARS, max_size=2)
)


def translated(text, source):
    return translation.translate(job_of(text, source, None), None)


@given(st.sampled_from(BASES), st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_any_values_give_a_config_that_loads_or_a_refusal(base, changes):
    try:
        result = translated(json.dumps(base | changes, ensure_ascii=False), "job.json")
    except InputError as error:
        assert "job.json" in str(error)
    else:
        assert load(yaml_text.parse(result.with_comments(), "saved").tree).data.train


@settings(max_examples=25)
@given(
    st.fixed_dictionaries(
        {"model": st.just("a/b"), "dataset": st.just("hf::c/d"), "use_hf": st.just(True)},
        optional={
            "learning_rate": st.floats(1e-9, 1),
            "warmup_ratio": st.floats(0, 0.99),
            "lora_rank": st.integers(1, 512),
            "per_device_train_batch_size": st.integers(1, 64),
            "gradient_accumulation_steps": st.integers(1, 64),
            "target_modules": st.lists(
                st.sampled_from(["q_proj", "None2", "1e3", "on"]), min_size=1
            ),
            "gradient_checkpointing": st.booleans(),
        },
    )
)
def test_flags_yaml_and_json_say_the_same(keys):
    words = [
        str(word)
        for key, value in keys.items()
        for word in (f"--{key}", *(value if isinstance(value, list) else [value]))
    ]
    from_flags = translated(f"swift sft {shlex.join(words)}", "job.sh").config
    assert from_flags == translated(yaml.safe_dump(keys), "job.yaml").config
    assert from_flags == translated(json.dumps(keys, indent="\t"), "job.json").config
    config = load(yaml_text.parse(from_flags, "saved").tree)
    assert config.train.lr == keys.get("learning_rate", 1e-4)
    assert config.train.warmup == keys.get("warmup_ratio", 0)
    assert config.lora.targets == keys.get("target_modules", ["all-linear"])


@settings(max_examples=20)
@given(st.sampled_from(BASES), st.text(min_size=1, max_size=8).map("x_{}".format))
@example(BASES[0], "x_\nseed: 1\u2028seed: 2\x85\x1b[31m")
def test_an_unknown_key_is_listed_and_changes_nothing(base, key):
    result = translated(yaml.safe_dump(base | {key: "value"}), "job.yaml")
    assert re.search(r"job.yaml:\d+: x_", "\n".join(result.report))
    assert "\x1b" not in result.with_comments()
    unchanged = translated(yaml.safe_dump(base), "job.yaml").config
    assert yaml.safe_load(result.with_comments()) == yaml.safe_load(unchanged)


def test_nothing_is_run_and_no_secret_is_printed(capsys, project):
    (project / "ds.json").write_text(json.dumps({"comet": {"api_key": SECRET}, "other": SECRET}))
    script = project / "run.sh"
    script.write_text(
        f"touch ran\nsource <(touch ran)\nexport HF_TOKEN={SECRET} PROXY=http://me:{SECRET}@host\n"
        f"NCCL_X=http://me:{SECRET}@host swift sft --model a/b --dataset c/d --deepspeed ds.json "
        f"--hub_token {SECRET} --swanlab_token={SECRET} --report_to swanlab --novel {SECRET} "
        f"--run_name $(touch ran {SECRET}) --output_dir `touch ran`"
    )
    result = raysft(capsys, "import", script)
    assert result.status == 0
    assert SECRET not in result.out + result.err
    for name in ("HF_TOKEN", "PROXY", "NCCL_X", "hub_token", "swanlab_token", "novel", "run_name"):
        assert name in result.out and name in result.err
    assert not list(project.parent.rglob("ran"))

    result = raysft(capsys, "import", f"swift sft --model https://me:{SECRET}@host/m --dataset a")
    assert (result.status, result.out) == (2, "")
    assert "model is a URL" in result.err and SECRET not in result.err


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("model: {path: a/b}", "a raysft config already"),
        ("distributed_type: FSDP", "a config of Accelerate"),
        ("", "holds neither keys"),
        ("model: " + "[" * 100_000, "nested over 32"),
        ("model: !!python/object/apply:print [a]", "tag .* is not supported"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=range(6),
)
def test_other_files_are_refused(imported, text, problem):
    with pytest.raises(InputError, match=problem):
        imported(text)


def test_a_piped_command_needs_no_heavy_library():
    program = (
        "import sys; from orchestrator.cli.importing import import_config; import_config('-');"
        "assert not {'torch', 'transformers', 'ray', 'swift'} & set(sys.modules)"
    )
    command = b"megatron sft --model a/b --dataset c/d --tuner_type lora \\\r\n --train_iters 7\r\n"
    done = subprocess.run([sys.executable, "-c", program], input=command, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert yaml.safe_load(done.stdout)["train"]["steps"] == 7


@pytest.mark.parametrize(
    ("workers", "schedule"),
    [
        (2, {"lr_scheduler_type": "cosine", "warmup_steps": 0.25, "num_train_epochs": 1.5}),
        (1, {"warmup_steps": 2, "max_steps": 5}),
    ],
    ids=["cosine", "default"],
)
def test_an_imported_config_trains_on_the_trainers_batches_and_rates(
    capsys, project, tiny_model, train_on_gloo, workers, schedule
):
    import torch
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    from tests.support.tiny import WORDS

    rows = [{"instruction": a, "input": "", "output": b} for a in WORDS for b in WORDS[:2]]
    (project / "data/faults.json").write_text(json.dumps(rows))
    shared = {"gradient_accumulation_steps": 3, "learning_rate": 3e-3, **schedule}
    job = {"model_name_or_path": str(tiny_model()), "dataset": "faults", "eval_dataset": "faults"}
    job |= {"per_device_train_batch_size": 1, **shared}
    (project / "job.yaml").write_text(yaml.safe_dump(job))
    result = raysft(capsys, "import", project / "job.yaml", "--workers", workers)
    Path("ours.yaml").write_text(result.out)
    run = train_on_gloo(load("ours.yaml"))

    # One process with a row for each of their GPUs stands for them all.
    arguments = TrainingArguments(
        "theirs", per_device_train_batch_size=workers, logging_steps=1, use_cpu=True, **shared
    )
    tokens = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * len(rows)
    theirs = Trainer(AutoModelForCausalLM.from_pretrained(tiny_model()), arguments, None, tokens)
    theirs.train()
    rates = [line["learning_rate"] for line in theirs.state.log_history if "learning_rate" in line]
    assert len(rates) >= 5
    assert run.curve("lr") == pytest.approx(rates, abs=1e-12)
    assert run.record["config"]["train"]["global_batch"] == 3 * workers
    assert run.record["best"]["step"] > 0
