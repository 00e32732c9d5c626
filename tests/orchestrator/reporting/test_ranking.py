from orchestrator.reporting.ranking import compared_findings, sweep_findings
from orchestrator.reporting.reading import read_folder
from orchestrator.reporting.sharing import shared
from tests.support.folders import GAINED, MISSED, metrics_of, write_run, write_sweep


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


def test_runs_that_left_out_other_rows_are_not_ranked(real_record, tmp_path):
    runs = [
        read_folder(write_run(tmp_path / name, real_record, metrics_of([3, 1]), [row] * 20))
        for name, row in (("strong", GAINED), ("weak", MISSED))
    ]
    for run in runs:
        run.record.blind_test.seen_rows = 1
        for row, line in enumerate(run.predictions):
            line.row = row
    assert compared_findings(runs)[1].answer == "strong"
    runs[1].predictions[-1].row = 20
    assert compared_findings(runs)[1].answer == "They cannot be compared"


def test_a_trial_that_could_not_win_is_not_the_runner_up(real_record, tmp_path):
    trials = [({}, "completed", [3, 2]), ({}, "diverged", [3, 1]), ({}, "pruned", [3, 2.5])]
    sweep = read_folder(write_sweep(tmp_path / "sweep", real_record, trials))
    for shown in (sweep, *shared([sweep])):
        assert sweep_findings(shown)[0].reason.endswith("Next was trial 2, with 2.5000.")
