from orchestrator.data.preparation import prepare_data
from orchestrator.evaluation.examples import read_examples
from orchestrator.models.model import open_model
from tests.support.tiny import chat, write_jsonl


def test_rows_without_a_system_prompt_get_the_configs_in_every_split(make_config, tmp_path):
    def prepared(name, rows, *keys):
        file = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        config = make_config(
            *(f"data.{split}={file}" for split in ("train", "validation", "test")), *keys
        )
        return prepare_data(config, model := open_model(config)), model

    bare, own = chat("disk full", "the disk"), chat("node lost", "the node", system="the node")
    spelled, _ = prepared("spelled", [bare | {"system": "the disk is"}, own])
    without, _ = prepared("bare", [bare, own])
    given, model = prepared("bare", [bare, own], "data.system=the disk is")
    for one, other, third in zip(given.splits, spelled.splits, without.splits, strict=True):
        assert one.counts.token_sha256 == other.counts.token_sha256 != third.counts.token_sha256
    prompts = [
        example.prompt[0]["content"] for example in read_examples(given.test, model.template)
    ]
    assert prompts == ["the disk is", "the node"]
