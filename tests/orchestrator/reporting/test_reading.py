import json

from orchestrator.reporting.reading import read_folder
from orchestrator.reporting.verdict import blind_finding
from orchestrator.tracking.feed import Feed
from orchestrator.workflows.report import make_report
from tests.support.cli import raysft
from tests.support.folders import GAINED, edit_json, metrics_of, write_run, write_sweep
from tests.support.releases import unpack_release

SECRET = "hunter2-7f3a"


def test_a_pause_between_rungs_is_no_restart(make_run, real_record):
    ends = [("paused", 0), ("killed", 10), ("failed", 20), ("finished", 30)]
    attempts = [real_record["attempts"][0] | {"status": s, "from_step": step} for s, step in ends]
    assert make_run(attempts=attempts).restarts == [20, 30]


def test_the_first_releases_evals_are_known_by_their_folders_name(tmp_path):
    run = unpack_release(tmp_path) / "runs/finished"
    assert list(read_folder(run).evals) == ["questions-d0722a62"]
    edit_json(run / "record.json", lambda record: record["best"].update(step=3))
    assert (read_folder(run).evals, read_folder(run).earlier_evals) == ({}, 1)


def test_the_first_releases_leaks_give_no_verdict(real_record, tmp_path, capsys):
    folder = write_run(tmp_path / "run", real_record, metrics_of([3, 1]), [GAINED] * 20)
    assert blind_finding(read_folder(folder)).answer == "Yes"
    edit_json(
        folder / "record.json", lambda r: r["data"]["test"]["audit"]["exact_leaks"].update(count=4)
    )
    for share in (False, True):
        page = make_report([folder], share=share).read_text()
        assert "No verdict" in page and "4 rows of 20" in page and "unseen" not in page
    (listed,) = json.loads(raysft(capsys, "runs", folder, "--json").out)
    assert listed["blind_score"]["leaked_rows"] == 4


def test_a_sweeps_new_leader_does_not_get_the_last_winners_scores(real_record, tmp_path, capsys):
    trials = [({"seed": 1}, "completed", [3, 2]), ({"seed": 2}, "completed", [3, 1])]
    folder = write_sweep(tmp_path / "sweep", real_record, trials, [GAINED] * 20)
    assert "exact_match" in make_report([folder]).read_text()
    edit_json(folder / "sweep.json", lambda sweep: sweep.update(best=sweep["trials"][1]))
    assert "exact_match" not in make_report([folder]).read_text()
    (listed,) = json.loads(raysft(capsys, "runs", folder, "--json").out)
    assert (listed["blind_score"], listed["best"]["val_loss"]) == (None, 1)


def test_values_of_env_that_the_first_release_stored_are_not_shown(real_record, tmp_path):
    other = write_run(tmp_path / "other", real_record, metrics_of([3, 2]))
    year = real_record["attempts"][0]["started"][:4]
    real_record["config"]["env"] = {"DB_PWD": SECRET, "NCCL_DEBUG": "TRACE", "YEAR": year}
    real_record["attempts"][0]["cause"] = SECRET
    real_record["config"]["sweep"] = {"space": {"env.GH_PAT": [f"{SECRET}-a", "b"]}}
    real_record["error"] = {"stage": "training", "message": f"No login with {SECRET}."}
    run = write_run(tmp_path / "run", real_record, metrics_of([3, 2]))
    sweep = write_sweep(
        tmp_path / "sweep", real_record, [({"env.GH_PAT": SECRET}, "completed", [3, 2])]
    )
    edit_json(
        sweep / "sweep.json", lambda stored: stored.update(hints=[f"env.GH_PAT={SECRET} won."])
    )
    for folders in ([run], [sweep], [sweep / "trials" / "000"], [run, other]):
        page = make_report(folders, tmp_path).read_text()
        assert SECRET not in page and "TRACE" in page
    (feed := Feed(run)).look()
    assert SECRET not in f"{feed.config} {feed.error}"
