import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError, load_config
from orchestrator.config import yaml_text
from orchestrator.config.idle_keys import idle_key_warnings
from orchestrator.config.keys import known_keys

MINIMAL = "model: {path: org/model}\ndata: {train: train.jsonl}\n"
BASE = {"model": {"path": "org/model"}, "data": {"train": "train.jsonl"}}


@pytest.fixture
def load(tmp_path):
    def load(text="", *overrides, encoding="utf-8"):
        (path := tmp_path / "job.yaml").write_bytes((MINIMAL + text).encode(encoding))
        return load_config(path, overrides)

    return load


def test_defaults(load, tmp_path):
    config = load()
    assert (config.name, config.output) == ("job", tmp_path / "runs")
    assert (config.lora.rank, config.lora.alpha, config.lora.targets) == (8, 32, ["all-linear"])
    assert (config.train.epochs, config.parallel.engine) == (3, "ddp")
    assert config.recorded()["data"]["max_length"] == "auto"


def test_the_schema_decides_what_is_a_number(load):
    text = (
        "name: 1e-4\ntrain: {lr: 1e-4, steps: 1e3, betas: [9e-1, 0.95]}\nenv: {A: 010, B: true}\n"
    )
    config = load(
        text, "model.template_args={t: 1e-4, thinking: no, quoted: '1'}", "train.eps=1E-6"
    )
    assert (config.name, config.train.lr, config.train.steps, config.train.eps) == (
        "1e-4",
        1e-4,
        1000,
        1e-6,
    )
    assert config.env == {"A": "010", "B": "true"}
    assert config.model.template_args == {"t": 1e-4, "thinking": False, "quoted": "1"}


def test_paths_start_from_the_config_and_in_overrides_from_here(load, tmp_path, monkeypatch):
    (here := tmp_path / "here" / "local").mkdir(parents=True)
    monkeypatch.chdir(here.parent)
    config = load("", "data.test=[a.jsonl, b.jsonl]", "model.path=local")
    assert config.data.train == [tmp_path / "train.jsonl"]
    assert config.data.test == [here.parent / "a.jsonl", here.parent / "b.jsonl"]
    assert config.model.path == str(here)


def test_only_an_explicit_null_turns_lora_off(load):
    assert load("lora:\n  # rank: 4\n").lora is not None
    assert load("lora: null\n").lora is None
    assert load("lora: null\n", "lora.rank=2").lora.rank == 2


def test_an_override_of_epochs_replaces_steps(load):
    train = load("train: {steps: 5}\n", "train.epochs=2").train
    assert (train.steps, train.epochs) == (None, 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_from_windows(load, encoding):
    assert load("name: größe\r\nseed: 3\r\n", encoding=encoding).name == "größe"


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16-le", 1)])
def test_a_file_in_an_encoding_that_it_does_not_declare_is_refused(load, encoding, line):
    with pytest.raises(
        InputError, match=f"job.yaml:{line}: not UTF-8 text. Save the file as UTF-8"
    ):
        load("name: größe\n", encoding=encoding)


def test_anchors_and_merges(load):
    assert load("env: {<<: [&a {A: x, B: y}, {C: z}], B: w}\n").env == {
        "A": "x",
        "B": "w",
        "C": "z",
    }


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 9)}]\n"
    for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (
            "train:\n  step: 5\n",
            [],
            r"job.yaml:4: unknown key train.step. Did you mean train.steps\?",
        ),
        ("lr: 1\n", [], r"Did you mean train.lr\?"),
        ("train: {learning_rate: 1}\n", [], r"Did you mean train.lr\?"),
        ("report_to: wandb\n", [], r"Did you mean tracking\?"),
        ("lora: {pissa_init: true}\n", [], "Remove it. raysft trains LoRA, DoRA or all"),
        ("use_dora: true\n", [], "Did you mean lora.dora"),
        ("report_to: wandb\n", [], "Did you mean tracking"),
        ("train.lr: 1\n", [], "write train.lr nested"),
        ("", ["trian.lr=1"], r"override: unknown key trian.lr. Did you mean train.lr\?"),
        ("", ["train.lr"], "KEY=VALUE"),
        ("", ["train.lr=fast"], "train.lr should be a valid number, not 'fast'"),
        ("", ["train.lr=nan"], "train.lr should be a finite number"),
        ("", ["parallel.workers=0"], "parallel.workers should be greater"),
        ("", ["name=../x"], "without slashes"),
        ("", ["data.train=[]"], "data.train"),
        ("lora: false\n", [], "lora is a section"),
        ("seed: 1\nseed: 2\n", [], "job.yaml:4: seed is already set on line 3"),
        ("train:\n\tlr: 1\n", [], "job.yaml:4: .*Indent with spaces"),
        ("train: {steps: 1, epochs: 1}\n", [], "keep one"),
        ("seed: !!python/object:os.system x\n", [], "tag"),
        pytest.param("seed: " + "[" * 9999, [], "nested over 32", id="deep"),
        pytest.param(BOMB, [], "aliases expand", id="bomb"),
        ("seed: &a [*a]\n", [], "job.yaml:3: nested over 32"),
        pytest.param(
            "seed: " + "[" * 33 + "1" + "]" * 33, [], "job.yaml:3: nested over 32", id="33"
        ),
        ("", ["lora=null", "model.quantize=nf4"], "QLoRA"),
        (
            "",
            ["parallel={engine: deepspeed, zero: 3}", "model.quantize=nf4"],
            "parallel.engine=fsdp",
        ),
        ("", ["parallel.zero=3"], "belongs to parallel.engine=deepspeed"),
        ("", ["parallel={engine: deepspeed, offload_parameters: cpu}"], "needs parallel.zero=3"),
        ("", ["parallel={engine: deepspeed, zero: 3, offload_optimizer: nvme}"], "nvme_path"),
        ("", ["blind_test.fields.a={}"], "either"),
        ("lora: {rank:16}\n", [], "job.yaml:3: `rank:16` in lora .*a space after the colon"),
        ("lora: {targets: q_proj,v_proj}\n", [], r"`v_proj` in lora .*list as \[a, b\]"),
        ("lora: {rslora}\n", [], "`rslora` in lora"),
        ("train: {steps: 1,000}\n", [], "`000` in train .*a number as 1000 or 0.001"),
        ("", ["train={lr: 0,001}"], "`001` reads as an unknown key"),
        ("", ["model.template_args={style: brief, kind}"], "`kind`"),
        ("sweep: {space: {train.lr: [0,001]}}\n", [], "job.yaml:3: `0,001` reads as two numbers"),
        ("", ["sweep.space={train.steps: [1,500, 2,500]}"], "`1,500` reads as two numbers"),
        ("", ["train.betas=[0,9, 0,95]"], "`0,9` reads as two numbers"),
        ("", ["sweep.space={train.epochs: [1,5, 2,5]}"], "`1,5` reads as two numbers"),
        ("train: {steps: 1.000}\n", [], "train.steps should have no point between its thousands"),
        ("", ["data.max_length=32.000"], "data.max_length should have no point"),
        ("env:\n  PWD: !hunter2\n", [], "env.PWD begins with ! or &; put its value in quotes.$"),
        ("env:\n  PWD: &hunter2\n", [], "env.PWD begins with ! or &"),
        ("", ["env.PWD:hunter2"], "^'env.PWD' is not an override"),
        ("train:\n  step:\n", [], r"job.yaml:4: unknown key train.step. Did you mean train.steps"),
        ("lorra:\n", [], "unknown key lorra"),
        ("", ["data.train=[{path: a.jsonl, row: }]"], "unknown key data.train.row.*mean rows"),
        ("", ["blind_test.fields={a: {equal: }}"], "unknown key blind_test.fields.a.equal"),
        ("", ["train.epochs=1e308"], "train.epochs should be at most"),
        ("", ["parallel.wait_minutes=1e20"], "parallel.wait_minutes should be less"),
        ("", ["data.encoding=base64"], "data.encoding should name a text encoding"),
    ],
)
def test_refusals_say_where_and_what_to_do(load, text, overrides, message, monkeypatch):
    monkeypatch.setattr(yaml_text, "MOST_VALUES", 1000)
    with pytest.raises(InputError, match=message):
        load(text, *overrides)


def test_the_last_override_wins(load):
    assert load("", "lora.rank=4", "lora={alpha: 8}", "lora.rank=16").lora.rank == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, "stage is 3, but parallel.zero is 2"),
        ({"zero_optimization": {"stage": 0}}, "parallel.engine=ddp"),
        ({"train_batch_size": 64}, "train_batch_size is 64, but train.global_batch is 8"),
        ({"gradient_accumulation_steps": 4}, "follows from"),
        ({"optimizer": {"type": "Lamb"}}, "AdamW"),
        ({"optimizer": {"params": {"lr": 0.1}}}, "train.lr is 0.0001"),
        ({"scheduler": {"type": "WarmupLR"}}, "train.schedule"),
        ({"bf16": {"enabled": True}}, "model.dtype"),
        ({"tensor_parallel": {"autotp_size": 2}}, "not supported"),
    ],
)
def test_conflicts_with_a_deepspeed_json_are_named(options, message):
    with pytest.raises(InputError, match=message):
        load_config({**BASE, "parallel": {"engine": "deepspeed", "zero": 2, "deepspeed": options}})


def test_secrets_are_not_recorded(load):
    config = load("env: {HF_TOKEN: hunter2, PROXY: 'http://me:hunter2@x', NCCL_DEBUG: INFO}\n")
    assert "hunter2" not in json.dumps(config.recorded()) + repr(config)
    assert config.recorded()["env"]["NCCL_DEBUG"] == "INFO"


@pytest.mark.parametrize(
    "name", ["DB_PWD", "GH_PAT", "SLACK_HOOK", "MY_FLAG", "HF_TOKEN", "NCCL_AUTH", "TORCH_DB_PWD"]
)
def test_a_value_is_recorded_only_if_it_is_known_to_be_harmless(load, name):
    harmless = {"NCCL_IB_PKEY": "0x7fff", "OMP_NUM_THREADS": "4", "TOKENIZERS_PARALLELISM": "false"}
    hidden = {name: "hunter2", "TORCH_HOME": "https://hooks.example/hunter2"}
    recorded = load(f"env: {json.dumps(harmless | hidden)}").recorded()
    assert recorded["env"] == harmless | dict.fromkeys(hidden, "<redacted>")


@pytest.mark.parametrize(
    ("text", "overrides"), [("env: {A:hunter2}", []), ("", ["env={A: x,hunter2}"])]
)
def test_a_slip_in_env_is_refused_without_its_text(load, text, overrides):
    with pytest.raises(InputError, match="a part of env") as refusal:
        load(text, *overrides)
    assert "hunter2" not in str(refusal.value)


def test_tight_lists_and_known_keys_without_a_value_are_taken(load):
    text = "train: {lr: , betas: [0.9,0.95]}\nenv:\n  A:\nsweep: {space: {lora.rank: [4,8,128]}}"
    config = load(text, "data.test={path: t.jsonl, rows: }")
    assert (config.train.lr, config.train.betas, config.env) == (1e-4, (0.9, 0.95), {})
    assert config.sweep.space == {"lora.rank": [4, 8, 128]}


def test_a_recorded_config_loads_as_itself(load):
    config = load("parallel: {engine: deepspeed, deepspeed: {zero_optimization: {stage: 3}}}\n")
    assert load_config(config.recorded()) == config


TREES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**9), 10**9)
    | st.floats(-1e9, 1e9)
    | st.text("ab :#'\"é\n1.e-"),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(st.dictionaries(st.text("abc", min_size=1), TREES, max_size=3))
def test_json_reads_as_itself(tree):
    assert yaml_text.typed(yaml_text.parse(json.dumps(tree), "x").tree) == tree


@given(st.sampled_from([key for key, _ in known_keys()]), TREES)
def test_any_value_for_any_key_is_taken_or_refused_without_a_traceback(key, value):
    try:
        config = load_config(
            BASE,
            [
                f"{key}={yaml.safe_dump(value, default_flow_style=True).removesuffix('...' + chr(10))}"
            ],
        )
    except InputError as error:
        assert str(error).strip()
    else:
        assert load_config(config.recorded()).recorded() == config.recorded()


@pytest.mark.parametrize("arguments", [["--help"], ["train", "missing.yaml"]])
def test_help_and_config_errors_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "ray"}
    assert result.returncode == (0 if arguments == ["--help"] else 2)


@pytest.mark.parametrize(
    "override",
    [
        "data.train={uri: 's3://me:hunter2@b/x'}",
        "output=s3://me:hunter2@b/x",
        "tracking.host=https://me:hunter2@h",
    ],
)
def test_a_password_in_a_uri_is_refused_and_not_repeated(load, override):
    with pytest.raises(InputError) as refusal:
        load("", override)
    assert "hunter2" not in str(refusal.value)


def test_an_override_narrows_an_elastic_range(load):
    parallel = load("parallel: {workers: [2, 16]}", "parallel.max_workers=4").parallel
    assert (parallel.workers, parallel.max_workers) == (2, 4)


def test_an_escape_that_is_no_character_is_refused(load):
    with pytest.raises(InputError, match="no character"):
        load('name: "\\U99999999"')


def test_an_override_of_workers_replaces_both_bounds():
    base = {"model": {"path": "some/model"}, "data": {"train": "train.jsonl"}}
    elastic = load_config(base, ["parallel.workers=[2, 16]"])
    for workers, bounds in [([2, 8], (2, 8)), (32, (32, None))]:
        parallel = load_config(elastic, {"parallel.workers": workers}).parallel
        assert (parallel.workers, parallel.max_workers) == bounds


def test_keys_that_another_leaves_idle_are_named():
    base = {"model": {"path": "some/model"}, "data": {"train": "train.jsonl"}}
    config = load_config(base, ["blind_test.regression=general.jsonl", "tracking.project=mine"])
    assert idle_key_warnings(load_config(config)) == [
        "Ignored, as there is no data.test: blind_test.regression.",
        "Ignored, as tracking.swanlab is off: tracking.project.",
    ]
    in_use = load_config(config, ["data.test=test.jsonl", "tracking.swanlab=offline"])
    assert idle_key_warnings(in_use) == []
