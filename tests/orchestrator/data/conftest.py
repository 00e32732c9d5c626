import pytest

from orchestrator import load_config
from orchestrator.data.preparation import prepare_data
from orchestrator.models.model import open_model
from tests.support.tiny import write_jsonl
from trainers.batching.tokens import TokenFile


@pytest.fixture
def prepared(make_config, tmp_path):
    def prepare(rows, *overrides):
        config = make_config(f"data.train={write_jsonl(tmp_path / 'r.jsonl', rows)}", *overrides)
        return prepare_data(config, open_model(config))

    return prepare


@pytest.fixture
def prepare(make_config):
    """Gives the data, and the prompt of each row of each split."""

    def run(**data):
        config = load_config(make_config(), {f"data.{key}": value for key, value in data.items()})
        model = open_model(config)
        prepared = prepare_data(config, model)
        prompts = {}
        for split in prepared.splits:
            file = TokenFile(split.tokens)
            texts = [model.template.decode(file.sequence(i).input_ids) for i in range(file.rows)]
            prompts[split.name] = [text.split("\n")[1].removesuffix("<|im_end|>") for text in texts]
        return prepared, prompts

    return run
