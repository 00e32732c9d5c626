"""The files that are written, and how a browser takes them."""

import json

import pytest

from orchestrator import RunFailed
from orchestrator.files.atomic import write_json
from orchestrator.workflows.report import make_report, write_report
from tests.support.browser import CHROMIUM, browser_tab
from tests.support.cli import raysft
from tests.support.folders import marked, metrics_of, write_run, write_sweep
from tests.support.tiny import write_jsonl

MARKUP = '</pre></title><script>document.title="ran"</script><img src="nothing.png">{{7*7}}$x^$'
PRIVATE = "private-7f3a"


@pytest.fixture
def drawn(monkeypatch):
    monkeypatch.setattr("orchestrator.workflows.train.write_report", write_report)


@pytest.fixture
def command(capsys):
    return lambda *arguments: raysft(capsys, "report", *arguments)


def everywhere(text, record, folder):
    """A run and a sweep with that text wherever users' data, hosts and paths get into one."""
    answers = [(text, json.dumps({"code": text}), text, json.dumps({"code": f"not {text}"}))]
    record["config"] |= {"env": {"HOST": text}, "output": f"/{text}"}
    record["config"]["model"] |= {"path": f"/{text}", "template_args": {"persona": text}}
    record["config"]["parallel"]["labels"] = {text: text}
    record["config"]["tracking"]["host"] = record["template"]["text"] = text
    record["model"]["path"] = record["data"]["train"]["files"][0]["path"] = f"/{text}"
    record["hardware"][0] |= {"host": text, "node": text}
    record |= {"warnings": [text], "error": {"stage": "training", "message": text}, "later": text}
    record["attempts"][0] |= {"later": text, "cause": text}
    run = write_run(folder / "run", record, metrics_of([3, 2, 1]), answers)
    lines, scores = marked([(text, text, text, "lost")])
    write_jsonl(run / "regression.jsonl", lines)
    stored = json.loads((run / "record.json").read_text())
    stored["blind_test"]["regression"] = scores.document() | {"data": record["data"]["train"]}
    write_json(run / "record.json", stored)
    trials = [
        ({"train.lr": 1e-3, "data.train": text}, "completed", [3, 2, 1]),
        ({"train.lr": 1e-5, "data.train": "b"}, "pruned", [3, 2.9]),
        ({"train.lr": 1e-1, "data.train": "b"}, "diverged", [3]),
        ({"train.lr": 1e-4, "data.train": "b"}, "out_of_time", None),
    ]
    sweep = write_sweep(folder / "sweep", record, trials, answers)
    stored = json.loads((sweep / "sweep.json").read_text())
    stored["trials"][2]["error"], stored["hints"] = text, [text]
    write_json(sweep / "sweep.json", stored)
    return run, sweep


def test_a_run_ends_with_its_report(make_config, train_on_gloo, data_files, drawn):
    config = make_config(f"data.test={data_files['test']}", "blind_test.max_new_tokens=2")
    folder = train_on_gloo(config, pause_at=3).folder
    assert not (folder / "report.html").exists()
    record = json.loads((folder / "record.json").read_text())
    record["attempts"][0]["status"] = "running"  # As a kill leaves it.
    write_json(folder / "record.json", record)
    run = train_on_gloo(config)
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


def test_so_does_one_that_fails_before_a_step(make_config, train_on_gloo, monkeypatch, drawn):
    monkeypatch.setattr("tests.support.gloo.GlooPool.start", lambda *_: 1 / 0)
    with pytest.raises(RunFailed) as failure:
        train_on_gloo(config := make_config())
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    page = (config.output / "run" / "report.html").read_text()
    assert "It failed in training" in page and "division by zero" in page


def test_a_report_that_cannot_be_drawn_only_warns(
    drawn, make_config, train_on_gloo, monkeypatch, capsys
):
    monkeypatch.setattr("orchestrator.workflows.report.make_report", lambda *_: 1 / 0)
    assert train_on_gloo(make_config()).record["status"] == "finished"
    assert "The report could not be drawn (ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_pages_open_without_errors_or_requests_and_markup_stays_text(real_record, tmp_path):
    run, sweep = everywhere(MARKUP, real_record, tmp_path)
    other = write_run(tmp_path / "other", real_record, metrics_of([3, 2]), name=MARKUP)
    pages = make_report([run]), make_report([sweep]), make_report([run, sweep, other], tmp_path)
    (control := tmp_path / "control.html").write_text(MARKUP)
    with browser_tab() as tab:
        assert tab.open(control) and tab.evaluate("document.title") == "ran"
        for page in pages:
            assert tab.open(page) == []
            assert tab.evaluate("document.querySelectorAll('script, img').length") == 0
            assert MARKUP in tab.evaluate("document.body.innerText")
            assert tab.evaluate("document.querySelector('svg').getBBox().height") > 100


def test_a_copy_to_share_has_no_samples_hosts_or_paths(real_record, tmp_path, command):
    run, sweep = everywhere(PRIVATE, real_record, tmp_path)
    assert PRIVATE in make_report([run]).read_text()
    for folders in ([run], [sweep], [run, sweep, "--to", tmp_path]):
        result = command(*folders, "--share")
        assert result.status == 0 and result.out.endswith("-shared.html\n")
        page = (tmp_path / result.out.strip()).read_text()
        assert "all_fields" in page and "<svg" in page
        assert PRIVATE not in page and str(tmp_path.parent) not in page
    page = (run / "report-shared.html").read_text()
    assert page.index("1 warning, left out") < page.index("<svg")


def test_attempts_show_what_they_cost(real_record, tmp_path):
    started = real_record["attempts"][0] | {
        "started": "2025-01-01T00:00:00+00:00",
        "ended": "2025-01-01T00:01:00+00:00",
    }
    lost = {"from_step": 0, "to_step": 3, "steps_lost": 1, "workers": 16, "cause": "A node left."}
    changes = {"attempts": [started | lost, started | {"from_step": 2}], "useful_share": 0.75}
    run = write_run(tmp_path / "run", real_record, metrics_of([3, 2, 1]), **changes)
    page = make_report([run]).read_text().partition("<summary>record.json")[0]
    for text in ("0 to 3, 1 lost", "A node left.", "Restart from step 2", "0:02:00, 75% of it"):
        assert text in page


def test_a_range_is_drawn_by_size_and_a_grid_by_name(real_record, tmp_path):
    trials = [
        ({"train.lr": 1e-5 * 2**n, "lora.rank": (3, 77)[n % 2]}, "completed", [3, 1 + n / 10])
        for n in range(8)
    ]
    page = make_report([write_sweep(tmp_path / "sweep", real_record, trials)]).read_text()
    chart = page.partition("Learning rate against rank")[2].partition("</svg>")[0]
    assert "learning rate (log scale)" in chart and ">77</text>" in chart
    assert all(f"<title>Trial {number}: train.lr" in chart for number in range(8))


def test_a_sweep_that_failed_has_a_page(real_record, tmp_path, command):
    sweep = write_sweep(tmp_path / "sweep", real_record, [({"seed": 1}, "failed", None)])
    assert "No trial has given a result" in make_report([sweep]).read_text()
    assert (
        "no winner to compare"
        in command(sweep, write_run(tmp_path / "run", real_record, metrics_of([3]))).err
    )


def test_bad_input_is_named(real_record, tmp_path, command):
    run = write_run(tmp_path / "run", real_record, metrics_of([3]))

    def refusal(*arguments):
        result = command(*arguments)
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
