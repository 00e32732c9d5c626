import pytest

from orchestrator import inspect_data
from orchestrator.templates.chat_template import ChatTemplate
from tests.support.tiny import chat


def test_a_cache_with_zeroed_bytes_is_made_again(prepared):
    rows = [chat("disk", " red" * 300)]
    file = prepared(rows).train.tokens
    whole = file.read_bytes()
    file.write_bytes(whole[:1000] + bytes(100) + whole[1100:])
    assert file.read_bytes() != whole
    assert prepared(rows).train.tokens.read_bytes() == whole


def test_tokenizing_happens_once_for_the_same_content(
    make_config, tmp_path, monkeypatch, data_files
):
    first = inspect_data(make_config())["train"]["token_sha256"]
    (copy := tmp_path / "moved.jsonl").write_bytes(data_files["train"].read_bytes())
    monkeypatch.setattr(ChatTemplate, "training_sequences", None)
    assert inspect_data(make_config(f"data.train={copy}"))["train"]["token_sha256"] == first
    with pytest.raises(TypeError):
        inspect_data(make_config("model.template_args.changed=true"))
