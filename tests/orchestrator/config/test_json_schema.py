import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from orchestrator.config import yaml_text
from tests.support.cli import raysft

ROOT = Path(__file__).parents[3]
JOB = {"model": {"path": "acme/model"}, "data": {"train": "rows.jsonl"}}


@pytest.fixture
def schema(capsys):
    Draft202012Validator.check_schema(document := json.loads(raysft(capsys, "schema").out))
    return Draft202012Validator(document)


def test_it_takes_every_config_that_is_shipped(schema):
    files = [*ROOT.glob("configs/*.yaml"), *ROOT.glob("examples/*/*.yaml")]
    assert len(files) > 5
    for file in files:
        tree = yaml_text.typed(yaml_text.parse(file.read_text(), str(file)).tree)
        assert not [error.message for error in schema.iter_errors(tree)], file


@pytest.mark.parametrize(
    "wrong",
    [{"train": {"rate": 1}}, {"lora": {"rank": 0}}, {"train": {"schedule": "step"}}, {"data": {}}],
)
def test_it_marks_mistakes(schema, wrong):
    assert schema.is_valid(JOB) and not schema.is_valid(JOB | wrong)


def test_every_key_is_described(schema):
    sections = [schema.schema, *schema.schema["$defs"].values()]
    keys = [pair for section in sections for pair in section.get("properties", {}).items()]
    assert not [name for name, key in keys if "description" not in key and "$ref" not in str(key)]
