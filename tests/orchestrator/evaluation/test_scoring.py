import pytest

from orchestrator.evaluation.predictions import Example
from orchestrator.evaluation.scoring import compare
from tests.support.folders import scored


def example(reference=None, gold=None):
    return Example("test.jsonl:1", {}, [], reference, gold)


def test_comparison():
    def rows(given):
        return [
            scored(example(gold={"c": gold}), f'{{"c": "{answer}"}}')
            for gold, answer in zip("AAABC", given, strict=True)
        ]

    result = compare(rows("BBBBB"), rows("ABBBC")).document()
    assert (result["base"]["c.accuracy"], result["adapter"]["c.accuracy"]) == (0.2, 0.6)
    assert result["adapter"]["c.macro_f1"] == pytest.approx((0.5 + 0.5 + 1) / 3)
    assert result["gain"]["c.accuracy"]["gain"] == pytest.approx(0.4)
    assert result["confusions"]["adapter"] == [
        {"field": "c", "expected": '"A"', "given": '"B"', "count": 2}
    ]
