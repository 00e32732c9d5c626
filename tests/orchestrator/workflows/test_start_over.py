"""`--replace` and `raysft clean`, which are the commands that delete."""

import pytest

from orchestrator.files.text import file_sha256
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.replacing import set_aside
from orchestrator.workflows.start_over import starting_over
from tests.support import plain
from tests.support.cli import raysft, write_config
from tests.support.folders import edit_json
from tests.support.releases import unpack_release
from tests.support.runs import Run


def contents(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("[!.]*") if p.is_file()
    }


@pytest.fixture
def job(make_config, copy_of_run, tmp_path):
    copy_of_run(config := make_config())
    return write_config(config, tmp_path / "job.yaml")


def test_the_old_run_stays_whole_until_the_new_one_has_finished(
    job, make_config, train_on_gloo, tmp_path, capsys
):
    runs = tmp_path / "runs"
    before, config = contents(runs / "run"), make_config("train.lr=1e-3")
    assert "--replace" in raysft(capsys, "train", job, "train.lr=1e-3").err
    starting_over(config, lambda: train_on_gloo(config, pause_at=3))
    assert before.items() <= contents(runs / "run.replaced").items()

    assert raysft(capsys, "train", job, "train.lr=1e-3", "--replace").status == 0
    run = Run(runs / "run")
    assert [attempt["from_step"] for attempt in run.record["attempts"]] == [0, 3]
    assert max(run.curve("lr")) == 1e-3
    assert [path.name for path in runs.glob("[!.]*")] == ["run"]


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("data.train=absent.jsonl", "absent.jsonl"),
        ("lora.targets=nothing", "lora.targets"),
        ("model.adapter={}", "which --replace would delete"),
    ],
)
def test_a_config_that_cannot_train_moves_nothing(job, tmp_path, capsys, override, told):
    before = contents(tmp_path / "runs")
    result = raysft(capsys, "train", job, override.format(tmp_path / "runs/run"), "--replace")
    assert (result.status, told in " ".join(result.err.split())) == (2, True)
    assert contents(tmp_path / "runs") == before


def test_a_sweep_that_cannot_run_moves_nothing(job, tmp_path, capsys):
    before = contents(tmp_path / "runs")
    assert (
        "compares trials" in raysft(capsys, "sweep", job, "train.eval_every=never", "--replace").err
    )
    assert contents(tmp_path / "runs") == before


def test_a_run_that_was_killed_under_the_same_config_goes_on(
    make_config, copy_of_run, train_on_gloo
):
    folder = copy_of_run(config := make_config(), pause_at=3).folder
    edit_json(folder / "record.json", lambda record: record.update(status="running"))
    run = starting_over(config, lambda: train_on_gloo(config))
    assert [attempt["from_step"] for attempt in run.record["attempts"]] == [0, 3]


def test_a_run_that_was_set_aside_stays_if_the_next_one_reads_it(job, tmp_path, capsys):
    set_aside(tmp_path / "runs/run", 1)
    old = tmp_path / "runs/run.replaced"
    assert raysft(capsys, "train", job, f"model.adapter={old}").status == 0
    assert (old / "adapter").is_dir()


def test_a_cleaned_run_of_the_first_release_still_shows_damage(tmp_path, capsys):
    folder = unpack_release(tmp_path) / "runs/finished"
    assert raysft(capsys, "clean", folder).status == 0
    assert not RunFolder(folder).checkpoint_steps()
    weights = folder / "adapter/adapter_model.safetensors"
    assert Run(folder).record["checksums"]["weights"][weights.name] == file_sha256(weights)


def test_a_run_that_is_training_and_a_strangers_folder_are_not_replaced(job, tmp_path, capsys):
    with RunFolder(tmp_path / "runs/run").locked():
        assert "Another raysft" in raysft(capsys, "train", job, "--replace").err
    (tmp_path / "runs/mine").mkdir()
    (tmp_path / "runs/mine/notes.txt").write_text("mine")
    assert "is not a run" in raysft(capsys, "train", job, "name=mine", "--replace").err
    assert sorted(path.name for path in tmp_path.glob("runs/[!.]*")) == ["mine", "run"]


def test_clean_deletes_only_checkpoints_that_nothing_needs(
    job, make_config, copy_of_run, tmp_path, capsys
):
    runs = tmp_path / "runs"
    copy_of_run(make_config("name=paused"), pause_at=5)
    copy_of_run(make_config("name=constant", "train.schedule=constant"))
    damaged = copy_of_run(make_config("name=damaged")).folder
    (damaged / "adapter/adapter_model.safetensors").write_bytes(b"cut")

    def left():
        return {path.name for path in runs.glob("[!.]*") if RunFolder(path).checkpoint_steps()}

    before = contents(runs)
    assert "This would free" in raysft(capsys, "clean", runs, "--dry-run").out
    assert contents(runs) == before
    assert raysft(capsys, "clean", runs).status == 0
    assert left() == {"paused", "constant", "damaged"}
    assert all(
        name.startswith("run/checkpoints/") for name in before.keys() - contents(runs).keys()
    )
    raysft(capsys, "clean", runs, "--all")
    assert left() == {"paused", "damaged"}

    assert "has already finished" in raysft(capsys, "train", job).out
    assert raysft(capsys, "export", runs / "run").status == 0
    plain.assert_delivers_its_best(Run(runs / "run"))
