"""Each package is unpacked elsewhere, and its config is loaded there as the cluster would."""

from pathlib import Path

import pytest

from orchestrator import InputError, load_config
from orchestrator.config import yaml_text
from orchestrator.data.readers.sources import find_files
from orchestrator.evaluation.user_scorer import load_scorer
from tests.orchestrator.submitting.files import uploaded, write

ROOT = Path(__file__).parents[3]
RECIPES = sorted(ROOT.glob("configs/*.yaml"))


def test_files_folders_globs_and_sources_give_the_same_rows_there(ship, laptop):
    write("a/part-10.jsonl", "a/part-2.jsonl", "a/in/x.csv", "a/README.md", "a/.venv/x.json")
    write("b[1]/x/1.jsonl", "b[1]/y/1.jsonl", "b[1]/y/2.csv", "../above/train.jsonl", "数据.jsonl")
    Path("link.jsonl").symlink_to(laptop / "数据.jsonl")
    sources = (
        "[a, {path: 'b[1]/*/*.jsonl', rows: 3}, ../above/train.jsonl, train.jsonl, link.jsonl]"
    )
    overrides = [f"data.train={sources}", f"data.test={laptop}/train.jsonl"]
    folder = ship(*overrides)
    here, there = load_config("job.yaml", overrides), load_config(folder / "job.yaml")
    for split in ("train", "test"):
        ours, theirs = (
            find_files(split, c.data.with_defaults(getattr(c.data, split))) for c in (here, there)
        )
        assert [file.identity() for file in ours] == [file.identity() for file in theirs]
        assert all(file.path.is_relative_to(folder) for file in theirs)
    assert len(uploaded(folder)) == 8


def test_a_model_a_template_and_a_scorer_with_its_imports(ship):
    write("m/config.json", "m/model.safetensors", "m/pytorch_model.bin", "m/onnx/a", "t.jinja")
    write("score.py", text="import json, rules_1\ndef f(answer, row): return rules_1.N\n")
    write("rules_1.py", text="from tables_1.deep import N\n")
    write("tables_1/deep.py", "passwords.py", "general.jsonl", text="N = 7\n")
    folder = ship(
        "model={path: m, template: t.jinja}",
        "blind_test={scorer: 'score.py:f', regression: general.jsonl}",
        "data.test=train.jsonl",
    )
    there = load_config(folder / "job.yaml")
    assert sorted(path.name for path in Path(there.model.path).iterdir()) == [
        "config.json",
        "model.safetensors",
    ]
    for path in (Path(there.model.template), *there.blind_test.regression):
        assert path.is_file() and path.is_relative_to(folder)
    assert "passwords.py" not in uploaded(folder)
    assert load_scorer(there.blind_test.scorer)("", {}) == 7


def test_no_neighbour_of_the_data_the_model_or_the_scorer_is_sent(ship):
    key = '{"type": "service_account", "private_key": "hunter2"}'
    secrets = (
        "id_rsa",
        "prod.env",
        "gcp-key.json",
        "passwords.txt",
        "deploy.py",
        "old.safetensors",
    )
    write(*(f"{folder}/{name}" for folder in ("d", "m", "rules") for name in secrets), text=key)
    write("d/a.jsonl", "d/gold.jsonl", "d/val.jsonl", "m/tokenizer.json", "m/w-1.safetensors")
    write("m/config.json", text='{"auto_map": {"AutoModel": "own.Model"}}')
    write("m/model.safetensors.index.json", text='{"weight_map": {"w": "w-1.safetensors"}}')
    write("score.py", text="from rules import exact")
    write("m/own.py", "rules/exact.py", text="from .parts import N")
    write("m/parts.py", "rules/parts.py", "rules/__init__.py", text="N = 1")
    given = (
        "model.path=m",
        "data={train: d, validation: d, test: d/gold.jsonl}",
        "blind_test.scorer=score.py:f",
    )
    model = ["config.json", "model.safetensors.index.json", "tokenizer.json", "w-1.safetensors"]
    scorer = ["score.py", "__init__.py", "exact.py", "parts.py"]
    sent = [*model, *scorer, "a.jsonl", "gold.jsonl", "val.jsonl"]
    folder = ship(*given)
    assert uploaded(folder) == sorted(sent)
    data = load_config(folder / "job.yaml").data
    assert [[p.name for p in split[0].iterdir()] for split in (data.train, data.validation)] == [
        ["a.jsonl"],
        ["val.jsonl"],
    ]
    trusting = ship(*given, "model.trust_remote_code=true")
    assert uploaded(trusting) == sorted([*sent, "own.py", "parts.py"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("users.json", '[{"user": "a", "password": "hunter2"}, {"user": "b"}]'),
        ("keys.csv", "user,password\na,hunter2\n"),
        ("link.jsonl", "-----BEGIN KEY-----\nhunter2\n"),
    ],
)
def test_a_file_that_only_has_the_suffix_of_data_is_not_sent(ship, name, text):
    write("d/a.jsonl")
    write("secret", text=text)
    Path("d", name).symlink_to("../secret")
    with pytest.raises(InputError, match=f"{name} holds no row"):
        ship("data.train=d")


def test_a_folder_is_checked_by_its_own_columns_and_encoding(ship):
    Path("d").mkdir()
    Path("d/a.csv").write_bytes("ticket,fix\ncafé,thé\n".encode("cp1252"))
    source = "{path: d, encoding: cp1252, columns: {prompt: ticket, response: fix}}"
    assert uploaded(ship(f"data.train={source}")) == ["a.csv"]


def test_rooted_paths_that_are_not_here_are_the_clusters(ship, laptop):
    write("mounted/big.jsonl")
    folder = ship(
        "data.train=[/cluster-only/*.jsonl, ~/b.jsonl, {hub: org/set}, mounted/big.jsonl]",
        "model.path=/cluster-only/model/",
        "model.template=qwen3",
        "blind_test.scorer=/cluster-only/s.py:f",
        shared=[Path("mounted")],
    )
    there = yaml_text.parse((folder / "job.yaml").read_text(), "").tree
    assert uploaded(folder) == []
    assert there["data"]["train"] == [
        "/cluster-only/*.jsonl",
        "~/b.jsonl",
        {"hub": "org/set"},
        f"{laptop}/mounted/big.jsonl",
    ]
    assert there["model"] == {"path": "/cluster-only/model/", "template": "qwen3"}
    assert there["blind_test"]["scorer"] == "/cluster-only/s.py:f"


@pytest.mark.parametrize(
    ("given", "there"),
    [("../out", "runs"), ("/mnt/runs", "/mnt/runs"), ("~/runs", "~/runs")],
)
def test_output(ship, given, there):
    text = (ship(f"output={given}") / "job.yaml").read_text()
    assert yaml_text.parse(text, "").tree["output"] == there


@pytest.mark.parametrize(
    "override",
    [
        "data.test=absent/*.jsonl",
        "model.path=./absent",
        "model.template=absent.jinja",
        "blind_test.scorer=absent.py:f",
        "blind_test.scorer=broken.py:f",
    ],
)
def test_a_relative_path_has_to_be_here(ship, override):
    write("broken.py", text="def f(:")
    with pytest.raises(InputError, match=f"^{override.partition('=')[0]}: .*(absent|broken)"):
        ship(override)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_all_other_keys_arrive_unchanged(ship, recipe):
    overrides = ("data={train: /cluster-only/a.jsonl}", "output=/mnt/runs")
    there = load_config(ship(*overrides, file=recipe) / "job.yaml")
    assert there == load_config(recipe, overrides)


def test_uris_are_left_to_the_cluster_and_elastic_sizes_arrive(ship):
    overrides = (
        "data.train=['s3://bucket/a/*.jsonl', {path: 'gs://bucket/b.jsonl', rows: 3}]",
        "model.path=s3://bucket/model",
        "output=gs://bucket/runs",
        "parallel.workers=[2, 8]",
        "sweep.space={train.lr: [1e-4, 1e-3], data.train: ['s3://bucket/c', 's3://bucket/d']}",
    )
    folder = ship(*overrides)
    assert uploaded(folder) == []
    assert load_config(folder / "job.yaml") == load_config("job.yaml", overrides)
