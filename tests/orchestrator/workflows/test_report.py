import json

import pytest

from orchestrator import RunFailed
from orchestrator.files.atomic import write_json
from orchestrator.workflows.report import write_report
from tests.support.cli import raysft
from tests.support.folders import metrics_of, write_run


def test_a_run_ends_with_its_report(make_config, train_on_gloo, data_files):
    config = make_config(f"data.test={data_files['test']}", "blind_test.max_new_tokens=2")
    folder = train_on_gloo(config, pause_at=3, report=write_report).folder
    assert not (folder / "report.html").exists()
    record = json.loads((folder / "record.json").read_text())
    record["attempts"][0]["status"] = "running"  # As a kill leaves it.
    write_json(folder / "record.json", record)
    run = train_on_gloo(config, report=write_report)
    page = (folder / "report.html").read_text()
    parts = (
        "Did it learn?",
        "Restart from step 3",
        "Blind test",
        "Wrong answers",
        "rank 0",
        "Record",
    )
    assert [page.index(part) for part in parts] == sorted(page.index(part) for part in parts)
    assert f"best: step 6, {run.record['best']['val_loss']:.4f}" in page


def test_so_does_one_that_fails_before_a_step(make_config, train_on_gloo, monkeypatch):
    monkeypatch.setattr("tests.support.gloo.GlooPool.start", lambda *_: 1 / 0)
    with pytest.raises(RunFailed) as failure:
        train_on_gloo(config := make_config(), report=write_report)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    page = (config.output / "run" / "report.html").read_text()
    assert "It failed in training" in page and "division by zero" in page


def test_a_report_that_cannot_be_drawn_only_warns(make_config, train_on_gloo, monkeypatch, capsys):
    monkeypatch.setattr("orchestrator.workflows.report.make_report", lambda *_: 1 / 0)
    assert (
        train_on_gloo(make_config("train.steps=2"), report=write_report).record["status"]
        == "finished"
    )
    assert "The report could not be drawn (ZeroDivisionError" in capsys.readouterr().out


def test_bad_input_is_named(real_record, tmp_path, capsys):
    run = write_run(tmp_path / "run", real_record, metrics_of([3]))

    def refusal(*arguments):
        result = raysft(capsys, "report", *arguments)
        assert result.status == 2
        return result.err

    assert f"Name the folder, such as {run}" in refusal(tmp_path)
    assert "is not a run" in refusal(run / "record.json")
    assert "end in .html" in refusal(run, "--to", run / "record.json")
    assert "cannot be written" in refusal(run, "--to", run / "record.json" / "page.html")
    for text, message in (
        ("{", "not a run's record"),
        ('{"format": 1}', "not as raysft wrote it"),
        ('{"format": 2}', "newer raysft"),
    ):
        (run / "record.json").write_text(text)
        assert message in refusal(run)
    (run / "sweep.json").write_text('{"format": 2}')
    assert "sweep.json was written by a newer raysft" in refusal(run)
