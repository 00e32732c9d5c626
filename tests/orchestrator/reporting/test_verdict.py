"""What the page says of curves and answers whose truth is known."""

import pytest

from orchestrator.reporting.ranking import compared_findings
from orchestrator.reporting.reading import read_folder
from orchestrator.reporting.samples import worse_answers, wrong_answers
from orchestrator.reporting.verdict import findings
from tests.support.folders import marked, metrics_of, write_run

GAINED, LOST = ("gained", "yes", "no", "yes"), ("lost", "yes", "yes", "no")
KEPT, MISSED = ("kept", "yes", "yes", "yes"), ("missed", "yes", "no", "no")


@pytest.fixture
def make_run(real_record, tmp_path):
    def make(validation=(3, 1), train=None, answers=None, name="run", **changes):
        metrics = metrics_of(validation, train)
        return read_folder(write_run(tmp_path / name, real_record, metrics, answers, **changes))

    return make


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
        ([("open", None, "a", "b")], "warn", "Not scored"),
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
    run.record.blind_test.regression = marked(general)[1]
    assert findings(run)[3].answer == answer


def test_what_the_base_had_right_is_shown_first():
    lines, scores = marked([GAINED, *[MISSED] * 40, KEPT, LOST])
    wrong = wrong_answers(lines, scores)
    assert [sample.turns[0][1] for sample in wrong.samples] == ["lost", *["missed"] * 29]
    assert wrong.caption.startswith("41 of 43 rows, by exact_match. The base had 1 of them right.")
    lines[0]["scores"]["adapter"]["cut_off"] = 1
    assert [(one.turns[0][1], one.tags["adapter"]) for one in worse_answers(lines).samples] == [
        ("gained", [("bad", "cut_off")]),
        ("lost", [("bad", "lower exact_match")]),
    ]


def test_a_pause_between_rungs_is_no_restart(make_run, real_record):
    ends = [("paused", 0), ("killed", 10), ("failed", 20), ("finished", 30)]
    attempts = [real_record["attempts"][0] | {"status": s, "from_step": step} for s, step in ends]
    assert make_run(attempts=attempts).restarts == [20, 30]


def test_runs_are_ranked_only_on_the_same_rows(make_run):
    weak = make_run([3, 1], answers=[MISSED] * 20, name="weak")
    strong = make_run([3, 2], answers=[GAINED] * 20, name="strong")
    close = make_run([3, 2], answers=[GAINED] * 19 + [MISSED], name="close")

    def answers(*runs):
        return [finding.answer for finding in compared_findings(runs)]

    assert answers(weak, strong) == ["weak", "strong"]
    assert answers(close, strong) == ["A tie", "The best two are within the noise"]
    weak.record.data.validation.token_sha256 = "other"
    weak.record.data.test.files[0].sha256 = "other"
    assert answers(weak, strong) == ["They cannot be compared"] * 2
