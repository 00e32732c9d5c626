"""What the page says of curves and answers whose truth is known."""

import pytest

from orchestrator.reporting.reading import read_folder
from orchestrator.reporting.verdict import blind_finding, findings
from orchestrator.runs.scores import Undecided
from tests.support.folders import (
    GAINED,
    KEPT,
    LOST,
    MISSED,
    metrics_of,
    scored_answers,
    write_run,
)


@pytest.mark.parametrize(
    ("validation", "train", "learned", "overfitted", "words"),
    [
        ([3, 2, 1], None, "Yes", "No", "still falling"),
        ([3, 1, 0.999], None, "Yes", "No", "last gains were small"),
        ([3, 0.001, 0.003], None, "Yes", "No", "close to its best"),
        ([3, 1, 1.5], [1, 0.2], "Yes", "Yes", "Step 2 is the result"),
        ([3, 1, 1.5], [1, 1.6], "Yes", "No, but it got worse", "train.lr"),
        ([3, 2.99], None, "Barely", "No", ""),
        ([3, 4, 5], [3, 5], "No", "No, but it got worse", "Step 0 is the result"),
        ([3], None, "Too early to say", "Too early to say", ""),
    ],
)
def test_curves(make_run, validation, train, learned, overfitted, words):
    first, second, _ = findings(make_run(validation, train))
    assert (first.answer, second.answer) == (learned, overfitted)
    assert words in second.reason


@pytest.mark.parametrize(
    ("answers", "tone", "answer"),
    [
        ([GAINED] * 20 + [MISSED] * 20, "good", "Yes"),
        ([GAINED] * 2 + [LOST] + [KEPT] * 20, "warn", "No, it is within the noise"),
        ([MISSED] * 20, "warn", "There is no gain"),
        ([LOST] * 20, "bad", "It is worse than the base"),
        ([("open", None, "a", "b")], "warn", "It cannot tell"),
        (None, "warn", "No blind test"),
    ],
)
def test_the_gain_against_the_noise(make_run, answers, tone, answer):
    finding = findings(make_run(answers=answers))[2]
    assert (finding.tone, finding.answer) == (tone, answer)


@pytest.mark.parametrize(
    ("general", "answer"),
    [([LOST] * 20, "Yes"), ([LOST] + [KEPT] * 20, "Perhaps, within the noise"), ([KEPT], "No")],
)
def test_the_regression_set(make_run, general, answer):
    run = make_run(answers=[GAINED])
    run.record.blind_test.regression = scored_answers(general)[1]
    assert findings(run)[3].answer == answer


@pytest.mark.parametrize(
    ("answers", "undecided", "verdict"),
    [
        ([GAINED] * 20, {"base": 20, "adapter": 0}, "No verdict"),
        ([GAINED] * 20, {"base": 1, "adapter": 0}, "Yes"),
        ([MISSED] * 20, {"base": 0, "adapter": 20}, "No verdict"),
        ([MISSED] * 20, {"base": 20, "adapter": 0}, "There is no gain"),
    ],
)
def test_the_token_limit_does_not_decide_the_verdict(
    real_record, tmp_path, answers, undecided, verdict
):
    run = read_folder(write_run(tmp_path / "run", real_record, metrics_of([3, 1]), answers))
    run.record.blind_test.undecided = Undecided(**undecided)
    assert blind_finding(run).answer == verdict
