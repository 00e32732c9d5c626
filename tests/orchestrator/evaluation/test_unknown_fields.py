import json
from dataclasses import replace

import pytest

from orchestrator import InputError
from orchestrator.config.blind_test_section import FieldRule
from orchestrator.evaluation.predictions import (
    Example,
    ScoringContext,
)
from orchestrator.evaluation.unknown_fields import never_given, unknown_keys
from tests.support.folders import scored


def test_a_gold_key_that_is_no_field_of_any_answer_is_left_out():
    gold, answer = {"code": "A", "keyword": "restart"}, '{"code": "A", "never": "restart it"}'
    example, trained = Example("t.jsonl:1", {}, [], None, gold), ["code", "never"]
    keys = unknown_keys([example], ScoringContext(), trained)
    assert never_given(keys, [answer, 'As asked: {"keyword": "x"}']) == []
    scores = scored(
        example, answer, False, ScoringContext(unscored=never_given(keys, [answer]))
    ).scores
    assert scores["all_fields"] == 1 and "keyword.accuracy" not in scores

    referenced = replace(example, reference=json.dumps(gold))
    assert unknown_keys([referenced], ScoringContext(), trained) == []
    with pytest.raises(InputError, match=r"fields\.keyword: .*'nevr'.* They have code, never"):
        unknown_keys([example], ScoringContext({"keyword": FieldRule(equals="nevr")}), trained)
