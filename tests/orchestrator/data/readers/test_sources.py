"""Folders, globs and limits, through to the prepared rows."""

import gzip
import json

import pytest

from orchestrator import InputError
from orchestrator.evaluation.eval_sets import read_examples
from orchestrator.models.model import open_model
from tests.support.templates import numbered
from tests.support.tiny import write_jsonl


def test_folders_and_globs_are_read_in_order_up_to_a_limit(prepare, tmp_path, capsys):
    (folder := tmp_path / "set [v2]" / ".cache").mkdir(parents=True)
    write_jsonl(folder / "hidden.jsonl", numbered("hidden", 1))
    folder = folder.parent
    write_jsonl(folder / "part-10.jsonl", numbered("ten", 2))
    (folder / "part-2.csv.gz").write_bytes(gzip.compress(b"prompt,response\ntwo,full\n"))
    for name in ("README.md", "dataset_info.json", "notes.txt", "_extra.jsonl"):
        (folder / name).write_text("{}")
    assert prepare(train=folder)[1]["train"] == ["two", "ten 0", "ten 1"]
    assert f"not read from {folder}: _extra.jsonl, notes.txt." in capsys.readouterr().out
    sources = [{"path": folder, "rows": 2}, folder / "*.jsonl"]
    assert prepare(train=sources)[1]["train"] == ["two", "ten 0", "ten 0", "ten 1"]
    write_jsonl(folder / "test.jsonl", numbered("held", 1))
    assert prepare(train=folder)[1]["train"] == ["two", "ten 0", "ten 1"]
    assert "as files of another split: test.jsonl." in capsys.readouterr().out
    with pytest.raises(InputError, match=r"data.train: .*\*.parquet: matches no file"):
        prepare(train=folder / "*.parquet")


def test_the_encoding_decides_the_rows_also_when_they_are_cached_or_read_again(prepare, tmp_path):
    (table := tmp_path / "t.csv").write_bytes(b"prompt,response\nplain,full\ncaf\xe9,full\n")
    with pytest.raises(InputError, match=r"t.csv:3: not UTF-8 text.*data\.encoding"):
        prepare(train=table, skip_bad_rows=True)
    assert prepare(train=table, encoding="cp1252")[1]["train"] == ["plain", "café"]
    data, prompts = prepare(train={"path": table, "encoding": "cp1251"}, encoding="cp1252")
    assert prompts["train"] == ["plain", "cafй"]
    assert [record.value()["prompt"] for _, record in data.train.records([1])] == ["cafй"]


def test_test_rows_of_any_format_become_questions(prepare, make_config, tmp_path):
    (table := tmp_path / "t.csv").write_text('Ticket;Fix;gold\nslow;wait;\nlost;;"{""a"": 1}"\n')
    (array := tmp_path / "t.json").write_text(
        json.dumps([{"query": "a"}, {"query": "b", "response": 2}])
    )
    data, _ = prepare(
        test=[{"path": table, "columns": {"prompt": "Ticket", "response": "Fix"}}, array]
    )
    questions = read_examples(data.test, open_model(make_config()).template)
    assert [(q.source.rpartition("/")[2], q.reference, q.gold) for q in questions] == [
        ("t.csv:2", "wait", None),
        ("t.csv:3", None, {"a": 1}),
        ("t.json:1: item 1", None, None),
        ("t.json:1: item 2", "2", None),
    ]
