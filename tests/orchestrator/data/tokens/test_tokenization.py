"""Which rows are kept, cut or refused."""

import pytest

from orchestrator import InputError, inspect_data, plan
from tests.support.tiny import chat, write_jsonl
from trainers.batching.tokens import TokenFile

END_OF_TURN = 2


def last_labels(split):
    tokens = TokenFile(split.tokens)
    sequences = map(tokens.sequence, range(len(tokens.lengths)))
    return [sequence.input_ids[sequence.labelled][-1] for sequence in sequences]


def test_no_row_is_cut_that_the_model_has_positions_for(prepared):
    train = prepared([chat("disk", " red" * 3000)]).train
    assert (train.counts.truncated, train.counts.labelled_tokens) == (0, 3001)
    assert prepared([chat("disk", " red" * 3000)], "data.max_length=2048").longest == 2048


def test_beyond_the_positions_no_answer_is_cut_in_two(prepared):
    endless = " red" * 5000
    train = prepared([chat("a", endless), chat("b", "green", "c", endless), chat("d", "e")]).train
    assert (train.counts.kept, train.counts.truncated, train.counts.dropped) == (2, 1, 1)
    assert last_labels(train) == [END_OF_TURN] * 2
    assert prepared([{"text": endless}]).train.counts.longest == 4096


def test_plan_is_for_the_longest_row(make_config, tmp_path):
    rows = write_jsonl(tmp_path / "r.jsonl", [chat("a", " red" * 3000)])
    config = make_config(f"data.train={rows}")
    assert plan(config)["max_length"] == inspect_data(config)["train"]["longest"] > 3000
    rows.unlink()
    assert plan(config)["max_length"] == 2048
    assert "could not be measured" in plan(config)["warnings"][0]


@pytest.mark.parametrize("blank", ["", " \n", "<think>\n\n</think>\n"])
def test_an_empty_answer_is_taken_for_a_missing_one(prepared, blank):
    rows = [chat("a", "b"), chat("c", blank)]
    with pytest.raises(InputError, match=r"r\.jsonl:2: has an empty answer.*allow_empty_answers"):
        prepared(rows)
    assert prepared(rows, "data.allow_empty_answers=true").train.counts.kept == 2


def test_a_field_that_is_ignored_is_not_read(prepared):
    rows = [chat("a", "b", Label=0), chat("c", "d", Label=1)]
    with pytest.raises(InputError, match=r"data\.ignore_fields"):
        prepared(rows)
    for key in ("data.ignore_fields", "data.train.ignore_fields"):
        assert prepared(rows, f"{key}=Label").train.counts.kept == 2


def test_a_refusal_says_where_a_source_with_its_own_columns_takes_the_advice(prepared):
    rows, own = [{"ask": "q", "chosen": "a", "rejected": "b"}], "data.train.columns.prompt=ask"
    with pytest.raises(InputError, match="`columns` of its own takes that key there"):
        prepared(rows, own, "data.columns.response=chosen")
    assert prepared(rows, own, "data.train.columns.response=chosen").train.counts.kept == 1
