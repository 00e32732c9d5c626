from orchestrator.evaluation.predictions import Example, ScoringContext
from tests.support.folders import scored
from tests.support.tiny import chat


def test_a_scorer_cannot_change_the_row():
    def scorer(_answer, row):
        row["gold"]["code"] = "changed"
        return len(row["messages"].pop()["content"])

    record = chat("disk", "full", gold={"code": "A"})
    example = Example("t.jsonl:1", record, record["messages"][:1], "full", record["gold"])
    first, second = (
        scored(example, '{"code": "A"}', False, ScoringContext(scorer=scorer)) for _ in "12"
    )
    assert first == second and second.scores["all_fields"] == 1
    assert record == chat("disk", "full", gold={"code": "A"})
