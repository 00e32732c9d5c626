import json
from pathlib import Path

import pytest

from tests.orchestrator.submitting.files import files_in


def write_here(files):
    for name, text in files.items():
        (path := Path("got/job", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def recorded(*attempts, step=3):
    best = {"step": step, "val_loss": 1.0} if step else None
    return json.dumps({"attempts": [{"id": a} for a in attempts], "last_step": step, "best": best})


def test_a_fetch_keeps_what_only_this_machine_has(fetch):
    fetch({"record.json": "1", "adapter/w.safetensors": "1", "evals/gone/scores.json": "1"})
    mine = ["evals/a/scores.json", "evals/b/scores.json", "merged/w.safetensors", "adapter/n.md"]
    write_here(mine := dict.fromkeys(mine, "mine"))
    second = {"record.json": "2", "adapter/w.safetensors": "2", "evals/c/scores.json": "2"}
    result = fetch(second | {"evals/b/scores.json": "2", "merged/w-1.safetensors": "2"})
    assert (result.status, result.out.count("is kept")) == (0, 2)
    assert files_in(Path("got/job")) == second | mine | {"evals/gone/scores.json": "1"}


@pytest.mark.parametrize("mark", [None, ""], ids=["with hashes", "without"])
def test_an_adapter_that_was_changed_here_is_neither_lost_nor_mixed(fetch, mark):
    first = {"record.json": "1", "adapter/config.json": "1", "adapter/w.safetensors": "1"}
    fetch(first)
    write_here(mine := {"adapter/config.json": "mine", "adapter/extra.safetensors": "mine"})
    assert "adapter was changed or damaged here" in fetch(first).out
    assert files_in(Path("got/job")) == first | mine
    if mark is not None:
        write_here({".fetched": mark})
    assert "local-changes/1" in fetch(second := dict.fromkeys(first, "2")).out
    assert files_in(Path("got/job/local-changes/1")) == (mine if mark is None else first | mine)
    assert {n: t for n, t in files_in(Path("got/job")).items() if "local" not in n} == second


def test_a_run_that_failed_before_its_first_step_gives_way_to_the_next_try(fetch):
    assert fetch({"record.json": recorded("a", step=0)}).status == 0
    assert fetch(trained := {"record.json": recorded("b"), "adapter/w": "b"}).status == 0
    assert fetch({"record.json": recorded("c", step=0)}).status == 1
    assert files_in(Path("got/job")) == trained


def test_a_sweep_with_a_new_winner_is_the_same_sweep(fetch):
    trials = {"sweep.json": "", "trials/001/record.json": recorded("a")}
    assert fetch(trials | {"record.json": recorded("a")}).status == 0
    later = trials | dict.fromkeys(["record.json", "trials/002/record.json"], recorded("b"))
    assert (fetch(later).status, files_in(Path("got/job"))) == (0, later)


@pytest.mark.parametrize(
    ("others", "record"), [({}, "record.json"), ({"sweep.json": ""}, "trials/000/record.json")]
)
def test_another_run_of_the_same_name_does_not_replace_a_fetched_one(fetch, others, record):
    def run(*attempts):
        return others | {record: recorded(*attempts)}

    assert [fetch(run("a")).status, fetch(run("a", "b")).status] == [0, 0]
    result = fetch(run("c"))
    assert (result.status, "another run of this name" in result.out) == (1, True)
    assert files_in(Path("got/job")) == run("a", "b")
