import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cli.display.blind_test import show_blind_test
from orchestrator.config.blind_test_section import FieldRule
from orchestrator.evaluation.metrics import METRICS, REGRESSION, TEST, Metric, main_metric, metric
from orchestrator.evaluation.predictions import (
    Example,
    Prediction,
    ScoringContext,
    repeated_answers,
)
from orchestrator.evaluation.scoring import compare, made_worse, score_row
from orchestrator.export.card import model_card
from orchestrator.export.serving import Written
from orchestrator.reporting.reading import read_folder
from orchestrator.reporting.verdict import blind_finding
from orchestrator.tracking.feed import Feed
from tests.support.folders import GAINED, metrics_of, scored, write_run

LONG = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen"


def example(reference=None, gold=None):
    return Example("test.jsonl:1", {}, [], reference, gold)


def reply(text, reference=None, prompt="a", gold=None):
    turns = [{"role": "user", "content": prompt}]
    asked = Example("general.jsonl:1", {}, turns, reference, gold, hash(prompt))
    return Prediction(asked, text, False)


def score_general(replies, task=(), fields=()):
    context = ScoringContext(training_fields=fields, repeated=repeated_answers([*replies, *task]))
    return [score_row(one, context, REGRESSION) for one in replies]


def scores_of(*replies, task=(), fields=()):
    return [row.scores for row in score_general(replies, task, fields)]


@pytest.mark.parametrize(
    ("answer", "exact", "valid", "required", "right"),
    [
        ('{"code": "A", "ok": true}', 1, 1, 1, 1),
        ('<think>{"code": "B"}</think>\n{"code": "A", "ok": true}\n', 1, 1, 1, 1),
        ('{"ok":true,"code":"A"}', 0, 1, 1, 1),
        ('Sure {here}:\n```json\n{"code": "A", "ok": true}\n```', 0, 0, 1, 1),
        ('{"code": "A", "ok": 1}', 0, 1, 1, 0),
        ('{"code": "A"}', 0, 1, 0, 0),
        ('{"code": "A", "ok": NaN}', 0, 0, 0, 0),
        ("42", 0, 0, 0, 0),
        pytest.param('{"a":' * 5000, 0, 0, 0, 0, id="deep"),
    ],
)
def test_an_answer_in_json(answer, exact, valid, required, right):
    context = ScoringContext(required_fields=["code", "ok"])
    scores = scored(example('{"code": "A", "ok": true}'), answer, False, context).scores
    names = ("exact_match", "valid_json", "required_fields", "all_fields")
    assert [scores[name] for name in names] == [exact, valid, required, right]


def test_gold_keys_follow_their_rules():
    context = ScoringContext(
        {"word": FieldRule(contained_in="never"), "kind": FieldRule(equals="code")}
    )
    asked = example(gold={"word": "重启", "kind": "A"})
    good = scored(asked, '{"never": ["x", "不要重启"], "code": "A"}', False, context).scores
    bad = scored(asked, '{"never": "x", "word": "重启", "kind": "A"}', True, context).scores
    assert (good["word.accuracy"], good["kind.accuracy"], good["cut_off"]) == (1, 1, 0)
    assert (bad["word.accuracy"], bad["kind.accuracy"], bad["cut_off"]) == (0, 0, 1)
    assert "exact_match" not in good


def test_one_line_adds_a_metric_to_the_verdict_the_terminal_the_card_and_the_trackers(
    real_record, tmp_path, request, terminal, capsys
):
    new = Metric("letters", lambda answer: len(answer.text), [TEST], priority=1, is_rate=False)
    METRICS.append(new)
    request.addfinalizer(lambda: METRICS.remove(new))
    folder = write_run(tmp_path / "run", real_record, metrics_of([3, 1]), [GAINED] * 20)
    run = read_folder(folder)
    assert blind_finding(run).reason.startswith("letters went from 2.000 to 3.000")
    show_blind_test(run.record.blind_test, terminal)
    assert re.search(r"letters +2\.000 +3\.000 +\+1\.000", capsys.readouterr().out)
    card = model_card(run.record, run.latest_test, Written(), whole=False)
    assert "| letters | 2.000 | 3.000 |" in card
    (feed := Feed(folder)).look()
    assert feed.summary()[1]["blind_test/gain/letters"] == 1


def test_the_verdict_goes_by_the_most_telling_metric_that_a_model_meets():
    def main(answer, scorer=None):
        row = scored(example('{"a": 1, "b": 2}'), answer, context=ScoringContext(scorer=scorer))
        return main_metric(compare([row], [row]))

    assert main('{"a": 1, "b": 2}', lambda *_: 5) == main("no") == "all_fields"
    assert main('{"b": 2}') == "b.accuracy"
    assert main('{"b": 2}', lambda *_: {"accuracy": 5}) == "scorer.accuracy"
    assert not metric("scorer.accuracy").is_rate and metric("b.macro_f1").is_rate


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
        ("यह किताब है", "कीताब", 0),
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
    def rows(answer):
        replies = [reply(answer(n), str(n), prompt=str(n)) for n in range(20)]
        return score_general(replies, [], ["code"])

    base = rows(lambda n: f"It is {n}.")
    scores = compare(base, rows(lambda n: '{"code": "A"}' if n else ""))
    scores.worse = made_worse(scores.gain)
    assert scores.worse == ["contains_reference", "training_format", "stock_answer"]
    show_blind_test(compare(base, base, regression=scores), terminal)
    said = capsys.readouterr().out
    assert "Worse on general prompts: contains_reference (100% to 0%), training_format" in said
    assert "within the noise: empty (0% to 5%)" in said


def test_a_regression_metric_that_is_no_rate_is_not_shown_as_one(request, terminal, capsys):
    METRICS.append(new := Metric("size", lambda one: len(one.text), [REGRESSION], is_rate=False))
    request.addfinalizer(lambda: METRICS.remove(new))
    base, adapter = (score_general([reply(text)]) for text in ("three", "one"))
    show_blind_test(compare(base, base, regression=compare(base, adapter)), terminal)
    assert "size (5.000 to 3.000)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "fields_right", "undecided"),
    [
        ('{"code": "A"}\n\n\n', 1, True),
        ('{"code', 0, True),
        ('<think>Perhaps {"code": "A"}', 0, True),
        ("<think>Hm.</think>The code is", 0, False),
    ],
)
def test_an_answer_that_was_cut_off_is_never_exact(text, fields_right, undecided):
    example = Example("t.jsonl:1", {}, [], '{"code": "A"}', None)
    scores = scored(example, text, True).scores
    assert (scores["exact_match"], scores["all_fields"]) == (0, fields_right)
    assert Prediction(example, text, True).undecided == undecided
