import numpy as np
import pytest

from orchestrator.config.blind_test_section import FieldRule
from orchestrator.evaluation.scoring import Question, Rubric, compare, mark
from orchestrator.evaluation.statistics import macro_f1, paired_gain


def question(reference=None, gold=None):
    return Question("test.jsonl:1", {}, [], reference, gold)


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
def test_marks(answer, exact, valid, required, right):
    rubric = Rubric(required_fields=["code", "ok"])
    scores = mark(question('{"code": "A", "ok": true}'), answer, False, rubric).scores
    names = ("exact_match", "valid_json", "required_fields", "all_fields")
    assert [scores[name] for name in names] == [exact, valid, required, right]


def test_gold_keys_follow_their_rules():
    rubric = Rubric({"word": FieldRule(contained_in="never"), "kind": FieldRule(equals="code")})
    asked = question(gold={"word": "重启", "kind": "A"})
    good = mark(asked, '{"never": ["x", "不要重启"], "code": "A"}', False, rubric).scores
    bad = mark(asked, '{"never": "x", "word": "重启", "kind": "A"}', True, rubric).scores
    assert (good["word.accuracy"], good["kind.accuracy"], good["cut_off"]) == (1, 1, 0)
    assert (bad["word.accuracy"], bad["kind.accuracy"], bad["cut_off"]) == (0, 0, 1)
    assert "exact_match" not in good


def test_comparison():
    def marks(given):
        return [
            mark(question(gold={"c": gold}), f'{{"c": "{answer}"}}', False, Rubric())
            for gold, answer in zip("AAABC", given, strict=True)
        ]

    result = compare(marks("BBBBB"), marks("ABBBC")).document()
    assert (result["base"]["c.accuracy"], result["adapter"]["c.accuracy"]) == (0.2, 0.6)
    assert result["adapter"]["c.macro_f1"] == pytest.approx((0.5 + 0.5 + 1) / 3)
    assert result["gain"]["c.accuracy"]["gain"] == pytest.approx(0.4)
    assert result["confusions"]["adapter"] == [
        {"field": "c", "expected": '"A"', "given": '"B"', "count": 2}
    ]


def test_an_invented_class_lowers_recall_only():
    assert macro_f1([("a", "a"), ("a", "z"), ("b", "b")]) == pytest.approx((2 / 3 + 1) / 2)


def test_the_interval_covers_the_true_gain_about_95_times_in_100():
    random = np.random.RandomState(0)
    covered = 0
    for _ in range(1000):
        ease = random.rand(40)
        gain = paired_gain(ease < 0.5, np.where(random.rand(40) < 0.7, ease, random.rand(40)) < 0.7)
        covered += gain.low <= 0.2 <= gain.high
    assert 930 <= covered <= 985


def test_two_rows_prove_nothing_and_other_scores_get_an_interval_too():
    assert paired_gain([0, 0], [1, 1]).low < 0
    gain = paired_gain([0.1, 0.2, 0.3, 0.4], [0.6, 0.9, 0.7, 0.8])
    assert 0.4 <= gain.low < gain.gain < gain.high <= 0.7
