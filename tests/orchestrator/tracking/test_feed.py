import json

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.tracking.feed import Feed, scalars_of
from tests.support.folders import metrics_of


def test_only_numbers_go_out():
    line = {"step": 3, "loss": 1, "tokens": 8, "step_seconds": 2, "note": "x", "gone": None}
    line |= {"flag": True, "grad_norm": float("nan"), "val_loss": 0.5, "memory_gib": 2}
    assert scalars_of(line) == {
        "train/loss": 1,
        "speed/tokens": 8,
        "speed/step_seconds": 2,
        "speed/tokens_per_second": 4,
        "validation/loss": 0.5,
        "memory/memory_gib": 2,
    }


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(1, 999)), max_size=6))
def test_each_line_comes_once_however_the_file_is_cut_and_rewritten(tmp_path_factory, states):
    """Between two looks, a resume may cut the file back and write the steps with other timings."""
    lines, feed, seen = metrics_of([5, 4, 3, 2, 1]), Feed(tmp_path_factory.getbasetemp()), []
    for length, seconds in [*states, (None, 1)]:
        text = "".join(json.dumps({**line, "step_seconds": seconds}) + "\n" for line in lines)
        (feed.folder / "metrics.jsonl").write_text(text[:length])
        seen += [(step, "validation/loss" in values) for step, values in feed.news()]
    assert seen == [(line["step"], "val_loss" in line) for line in lines]
