from orchestrator.reporting.reading import Line
from orchestrator.reporting.samples import worse_answers, wrong_answers
from tests.support.folders import GAINED, KEPT, LOST, MISSED, scored_answers


def test_what_the_base_had_right_is_shown_first():
    lines, scores = scored_answers([GAINED, *[MISSED] * 40, KEPT, LOST])
    lines = [Line(**line) for line in lines]
    wrong = wrong_answers(lines, scores)
    assert [sample.turns[0][1] for sample in wrong.samples] == ["lost", *["missed"] * 29]
    assert wrong.caption.startswith("41 of 43 rows, by chrf. The base had 1 of them right.")
    lines[0].scores["adapter"]["cut_off"] = 1
    assert [(one.turns[0][1], one.tags["adapter"]) for one in worse_answers(lines).samples] == [
        ("lost", [("bad", f"lower {name}") for name in ("chrf", "rouge_l", "exact_match")]),
        ("gained", [("bad", "cut_off")]),
    ]
