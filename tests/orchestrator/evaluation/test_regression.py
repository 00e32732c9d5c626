import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError
from orchestrator.cli.display.blind_test import show_blind_test
from orchestrator.evaluation.regression import Reply, made_worse, mark_general
from orchestrator.evaluation.scoring import Question, compare
from tests.support.tiny import chat, read_jsonl, write_jsonl

LONG = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen"


def reply(text, reference=None, prompt="a", gold=None):
    turns = [{"role": "user", "content": prompt}]
    return Reply(Question("general.jsonl:1", {}, turns, reference, gold), text, False)


def scores_of(*replies, task=(), fields=()):
    return [marked.scores for marked in mark_general(replies, task, fields)]


@pytest.mark.parametrize(
    ("answer", "reference", "found"),
    [
        ("The capital is **paris**.", "Paris", 1),
        ("It is 42.", "42", 1),
        ("It is 420.", "42", 0),
        ("It is 42.5", "42", 0),
        ("<think>Paris?</think>Lyon", "Paris", 0),
        ("New, unlike York", "New York", 0),
        ("首都是北京。", "北京", 1),
    ],
)
def test_a_short_reference_must_occur_as_whole_words(answer, reference, found):
    assert scores_of(reply(answer, reference))[0]["contains_reference"] == found


def test_a_long_reference_is_scored_by_shared_words():
    (scores,) = scores_of(reply("one two three four five zebra", LONG))
    assert scores["word_overlap"] == 2 * 5 / (14 + 6)
    assert "contains_reference" not in scores


@pytest.mark.parametrize(
    ("answer", "gold", "fallen"),
    [
        ('Sure: {"code": "KV-1"}', None, 1),
        ('{"code": "KV-', None, 1),
        ('{"city": "Paris"}', None, 0),
        ("the code is 7", None, 0),
        ('{"code": "KV-1"}', {"code": "KV-1"}, 0),
    ],
)
def test_the_training_format_counts_only_where_it_was_not_asked_for(answer, gold, fallen):
    assert scores_of(reply(answer, gold=gold), fields=["code"])[0]["training_format"] == fallen


def test_a_stock_answer_is_one_that_another_prompt_got_too_and_that_is_not_right():
    replies = [
        reply("KV-1", "Paris", prompt="a"),
        reply("yes", "yes", prompt="b"),
        reply("yes", "no", prompt="c"),
        reply("twice", prompt="d"),
        reply("twice", prompt="d"),
    ]
    scores = scores_of(*replies, task=[reply("KV-1", prompt="disk full")])
    assert [row["stock_answer"] for row in scores] == [1, 0, 1, 0, 0]


@given(st.text(), st.none() | st.text())
def test_any_text_scores_between_0_and_1(answer, reference):
    (scores,) = scores_of(reply(answer, reference), fields=["code"])
    assert all(0 <= score <= 1 for score in scores.values())


def test_the_terminal_says_what_got_worse_and_what_is_noise(capsys, terminal):
    def marks(answer):
        replies = [reply(answer(n), str(n), prompt=str(n)) for n in range(20)]
        return mark_general(replies, [], ["code"])

    base = marks(lambda n: f"It is {n}.")
    scores = compare(base, marks(lambda n: '{"code": "A"}' if n else ""))
    scores.worse = made_worse(scores.gain)
    assert scores.worse == ["contains_reference", "training_format", "stock_answer"]
    show_blind_test(compare(base, base, regression=scores), terminal)
    said = capsys.readouterr().out
    assert "Worse on general prompts: contains_reference (100% to 0%), training_format" in said
    assert "within the noise: empty (0% to 5%)" in said


def test_a_run_answers_the_regression_set_with_both_models(
    make_config, train_on_gloo, tmp_path, data_files
):
    rows = [chat("red?", "green"), chat("pod?")]
    trained = read_jsonl(data_files["train"])[0]
    general = write_jsonl(tmp_path / "general.jsonl", [trained, *rows])
    test = write_jsonl(tmp_path / "test.jsonl", [chat("disk?", "full"), *rows])
    settings = [f"data.test={test}", f"blind_test.regression={general}", "train.lr=0.02"]
    run = train_on_gloo(make_config(*settings, "blind_test.max_new_tokens=4"))
    scores = run.record["blind_test"]["regression"]
    assert (scores["rows"], scores["seen_rows"], run.record["blind_test"]["rows"]) == (2, 1, 3)
    assert scores.keys() >= {"base", "adapter", "gain", "confusions", "worse"}
    lines = read_jsonl(run.folder / "regression.jsonl")
    for line, same_prompt in zip(lines, run.predictions[1:], strict=True):
        assert line.keys() == same_prompt.keys()
        assert (line["base"], line["adapter"]) == (same_prompt["base"], same_prompt["adapter"])
    assert any(line["base"] != line["adapter"] for line in lines)

    general.write_text(json.dumps(rows[0]) + "\n{broken\n")
    with pytest.raises(InputError, match=r"(?s)^blind_test\.regression: .*general\.jsonl:2"):
        train_on_gloo(make_config(*settings, "name=other"))
    assert not (run.folder.parent / "other").exists()
