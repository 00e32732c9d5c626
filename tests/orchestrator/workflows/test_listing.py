import json
import shutil

from orchestrator.runs.folder import RunFolder
from tests.support.cli import raysft
from tests.support.folders import write_sweep


def test_runs_are_listed_as_they_really_stand(trained, capsys, data_files, tmp_path):
    run = trained(f"data.test={data_files['test']}", "blind_test.max_new_tokens=2")
    output = run.folder.parent

    def plant(name, file, document):
        (output / name).mkdir(parents=True, exist_ok=True)
        (output / name / file).write_text(json.dumps(document))

    for name in ("live", "dead"):
        plant(name, "record.json", {**run.record, "status": "running", "blind_test": None})
    best, trials = run.record["best"], [({}, "paused", [2.0]), ({}, "waiting", None)]
    searching = write_sweep(output / "searching", run.record, [*trials, ({}, "paused", [3, 1.5])])
    (searching / "record.json").unlink()
    sweep = json.loads((searching / "sweep.json").read_text())
    plant("searching", "sweep.json", sweep | {"status": "running"})
    winner = sweep["best"] | {"best_step": best["step"], "best_val_loss": best["val_loss"]}
    plant("searched", "sweep.json", sweep | {"best": winner})
    shutil.copy(run.folder / "record.json", output / "searched")
    plant("searched/trials/000", "record.json", run.record)
    plant("[red]broken\x1b", "record.json", {"format": 1})
    plant("notes", "todo.json", {})

    with RunFolder(output / "dead").locked():
        pass
    with RunFolder(output / "live").locked():
        listed = {r["name"]: r for r in json.loads(raysft(capsys, "runs", output, "--json").out)}
    assert {name: found["status"] for name, found in listed.items()} == {
        "run": "finished",
        "live": "running",
        "dead": "killed",
        "searching": "killed",
        "searched": "finished",
        "[red]broken\x1b": "unreadable",
    }
    assert listed["run"]["best"] == listed["searched"]["best"] == run.record["best"]
    scores = {side: run.record["blind_test"][side]["chrf"] for side in ("base", "adapter")}
    assert listed["run"]["blind_score"] == {"metric": "chrf", **scores}
    assert (listed["searching"]["trial_count"], listed["searching"]["best"]["val_loss"]) == (3, 1.5)

    table = raysft(capsys, "runs", output).out
    assert f"{run.record['best']['val_loss']:.4f}" in table and "3 trials" in table
    assert r"[red]broken\x1b" in table and "\x1b" not in table
    assert "holds no runs" in raysft(capsys, "runs", output / "notes").out
    assert raysft(capsys, "runs", tmp_path / "absent").status == 2
