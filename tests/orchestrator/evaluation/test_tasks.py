"""The measure suits the task, with no option set."""

import random

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.evaluation.final_answers import given_value, stated_value
from orchestrator.evaluation.metrics import TEST, main_metric
from orchestrator.evaluation.predictions import Example, Prediction, ScoringContext
from orchestrator.evaluation.scoring import compare, score_row
from orchestrator.evaluation.statistics import grouped_gain, paired_gain
from orchestrator.evaluation.tasks import Task
from orchestrator.reporting.verdict import finding_of


def scored(references, answers, cut_off=False, **fields):
    listed = [[one] if isinstance(one, str) else one for one in references]
    context = ScoringContext(task=Task.of([first for first, *_ in listed]))
    examples = [
        Example("t:1", {}, [], first, None, row, tuple(others), **fields)
        for row, (first, *others) in enumerate(listed)
    ]
    pairs = zip(examples, answers, strict=True)
    return [score_row(Prediction(one, text, cut_off), context, TEST) for one, text in pairs]


@pytest.mark.parametrize(
    ("references", "answer", "rouge_l"),
    [
        (
            ["The pub is by the river.", "A pub stands near the river."],
            "A pub near the river",
            10 / 11,
        ),
        (["\u786c\u76d8\u5df2\u6ee1\u4e86"], "\u786c\u76d8\u6ee1", 6 / 8),
        (
            ["\u0414\u0438\u0441\u043a \u043f\u043e\u043b\u043e\u043d"],
            "\u0434\u0438\u0441\u043a",
            2 / 3,
        ),
        (["Anything"], "", 0),
    ],
)
def test_free_text_gets_sacrebleus_chrf_and_rouge_l_in_any_script(references, answer, rouge_l):
    (row,) = scored([references], [answer])
    assert row.scores["chrf"] == sacrebleu.sentence_chrf(answer, references).score / 100
    assert row.scores["rouge_l"] == pytest.approx(rouge_l)


def sentences(seed, count=40):
    chance = random.Random(seed)
    words = ["".join(chance.choices("abcdefghijklmnop", k=7)) for _ in range(4 * count)]
    return [f"The place is called {' '.join(words[4 * n : 4 * n + 4])}." for n in range(count)]


def test_an_adapter_that_learnt_only_the_style_is_told_from_one_that_learnt_the_task():
    references = sentences(0)
    base = scored(references, ["I cannot say, I cannot say, I cannot say, " * 5] * 40, cut_off=True)
    good, shuffled = (
        finding_of(compare(base, scored(references, answers), seen_rows=0))
        for answers in ([text[:-9] for text in references], sentences(1))
    )
    assert (good.answer, shuffled.answer) == ("Yes", "Only in style")
    for told in ("chrf went from", "The base hardly ever stops", "from 45 to 7 words"):
        assert told in good.reason
    assert base[0].scores["repetition"] == pytest.approx(1 - 3 / 42)


def test_a_label_is_found_in_a_sentence_unless_several_are_named():
    references = ["spam", "not spam", "A", "spam", "not spam", "A", "spam", "spam"]
    answers = [
        "Spam.",
        "This is not spam",
        "It is a mail",
        "not spam",
        "spam or not spam",
        "(A)",
        "spammy",
        "spam",
    ]
    rows = scored(references, answers)
    assert [row.scores["accuracy"] for row in rows] == [1, 1, 0, 0, 0, 1, 0, 1]
    scores = compare(scored(references, [""] * 8), rows)
    assert main_metric(scores) == "accuracy" and "chrf" not in scores.adapter
    assert scores.adapter["macro_f1"] == pytest.approx((4 / 6 + 2 / 4 + 2 / 3) / 3)
    assert ("spam", "not spam") in [(c.expected, c.given) for c in scores.confusions.adapter]


@pytest.mark.parametrize(
    ("reference", "answer", "right"),
    [
        ("3 + 4 = 7\n#### 1,200", "So she pays $1200.00 in all.", True),
        (r"Thus \boxed{\frac{1}{2}}.", "The answer is 0.5, as 2 halves make 1.", True),
        (r"\boxed{\dfrac{\pi}{2}}", r"First \boxed{1}, then $\boxed{ \frac{\pi}{2} }$", True),
        (r"\boxed{12 \text{ cm}}", "**Answer:** 12", True),
        ("-3", "5-3", False),
        ("-3", "It is \u22123.", True),
        ("42", "42 is wrong, it is 142", False),
        (r"\boxed{x+1}", r"\boxed{x-1}", False),
        ("7", "1/0", False),
    ],
)
def test_a_final_answer_is_compared_as_a_value(reference, answer, right):
    (row,) = scored([reference], [answer])
    assert row.scores["final_answer"] == right


def test_text_that_merely_holds_numbers_is_free_and_unfinished_work_has_no_result():
    assert Task.of(["It is rated 5 out of 5", "Opened in 1999"]) == Task()
    (row,) = scored(["12"], ["First, 3 times 4 is 12"], cut_off=True)
    assert (row.scores["final_answer"], row.undecided) == (0, True)


@given(st.text(alphabet="0123456789-+.,/e$% \\{}boxedfrac#\n\u0663", max_size=30), st.fractions())
def test_any_text_has_a_value_or_none_and_a_fraction_its_own(text, fraction):
    assert stated_value(text) is None or given_value(text) is not None
    assert given_value(f"So we get {fraction}.") == str(fraction)


def test_a_few_json_answers_do_not_decide_for_free_text():
    references = ['{"a": 1}', *sentences(0, 9)]
    scores = compare(scored(references, [""] * 10), scored(references, references))
    assert main_metric(scores) == "chrf"


def test_the_turns_of_one_conversation_are_no_separate_evidence():
    base, adapter = [0] * 40, [1] * 20 + [0] * 20
    apart, together = (
        grouped_gain(base, adapter, [1] * 40, [n // k for n in range(40)]) for k in (1, 10)
    )
    assert apart == paired_gain(base, adapter)
    assert together.gain == apart.gain and together.low < 0 < apart.low
