"""The blind test as a run and `raysft eval` take it."""

import json
import shutil

import pytest

from orchestrator import InputError
from orchestrator.workflows.report import make_report
from tests.support.cli import raysft
from tests.support.runs import evaluate_on_gloo
from tests.support.tiny import chat, read_jsonl, write_jsonl

BRIEF = "blind_test.max_new_tokens=3"


def first_exchange(path, change=str):
    prompt, answer = (turn["content"] for turn in read_jsonl(path)[0]["messages"][:2])
    return chat(change(prompt), answer)


def test_a_run_answers_the_regression_set_with_both_models(
    make_config, train_on_gloo, tmp_path, data_files
):
    rows = [chat("red?", "green"), chat("pod?")]
    trained = read_jsonl(data_files["train"])[0]
    general = write_jsonl(tmp_path / "general.jsonl", [trained, *rows])
    test = write_jsonl(tmp_path / "test.jsonl", [chat("disk?", "full"), *rows])
    settings = [f"data.test={test}", f"blind_test.regression={general}", "train.lr=0.02"]
    run = train_on_gloo(make_config(*settings, "blind_test.max_new_tokens=4"))
    scores = run.record["blind_test"]["regression"]
    assert (scores["rows"], scores["seen_rows"], run.record["blind_test"]["rows"]) == (2, 1, 3)
    assert scores.keys() >= {"base", "adapter", "gain", "confusions", "worse"}
    lines = read_jsonl(run.folder / "regression.jsonl")
    for line, same_prompt in zip(lines, run.predictions[1:], strict=True):
        assert line.keys() == same_prompt.keys()
        assert (line["base"], line["adapter"]) == (same_prompt["base"], same_prompt["adapter"])
    assert any(line["base"] != line["adapter"] for line in lines)

    general.write_text(json.dumps(rows[0]) + "\n{broken\n")
    with pytest.raises(InputError, match=r"(?s)^blind_test\.regression: .*general\.jsonl:2"):
        train_on_gloo(make_config(*settings, "name=other"))
    assert not (run.folder.parent / "other").exists()


def test_only_unseen_rows_are_scored_also_when_the_training_files_are_gone(
    make_config, train_on_gloo, data_files, tmp_path, capsys
):
    own = {name: shutil.copy(data_files[name], tmp_path) for name in ("train", "validation")}
    seen = [
        first_exchange(data_files["train"], str.upper),
        first_exchange(data_files["validation"]),
    ]
    test = write_jsonl(
        tmp_path / "t.jsonl", [seen[0], chat("red?", "a"), seen[1], chat("pod?", "b")]
    )
    run = train_on_gloo(
        make_config(*(f"data.{k}={v}" for k, v in own.items()), f"data.test={test}", BRIEF)
    )
    said, scores = capsys.readouterr().out, run.record["blind_test"]
    assert said.index("2 of 4 rows have a prompt that is in") < said.index("validation loss")
    assert (scores["rows"], scores["seen_rows"]) == (2, 2)
    assert [(line["source"], line["reference"]) for line in run.predictions] == [
        (f"{test}:2", "a"),
        (f"{test}:4", "b"),
    ]

    for name in own:
        (tmp_path / f"{name}.jsonl").unlink()
    alone = evaluate_on_gloo(
        run.folder, {"data.test": write_jsonl(tmp_path / "u.jsonl", [chat("pod?"), *seen])}
    )
    assert (alone["rows"], alone["seen_rows"], alone["best"]) == (1, 2, run.record["best"])
    (line,) = read_jsonl(tmp_path / alone["predictions"])
    assert all(line[side] == run.predictions[1][side] for side in ("base", "adapter"))


def test_with_no_unseen_row_there_is_no_verdict_until_a_later_eval(
    make_config, train_on_gloo, data_files, capsys
):
    config = make_config(f"data.test={data_files['validation']}", BRIEF)
    run = train_on_gloo(config)
    scores = run.record["blind_test"]
    assert (run.record["status"], scores["rows"], scores["seen_rows"]) == ("finished", 0, 7)
    assert scores["base"] == scores["adapter"] == scores["gain"] == {}
    assert "Blind test: no verdict" in capsys.readouterr().out
    for share in (False, True):
        assert "No verdict" in make_report([run.folder], share=share).read_text()
    assert "no verdict, 7 rows seen" in raysft(capsys, "runs", config.output).out

    assert raysft(capsys, "eval", run.folder, "--data", data_files["test"]).status == 0
    assert "on 5 unseen rows" in make_report([run.folder]).read_text()


def test_an_eval_of_an_earlier_best_step_gives_no_verdict(make_config, train_on_gloo, data_files):
    folder = train_on_gloo(config := make_config(BRIEF), pause_at=3).folder
    assert evaluate_on_gloo(folder, {"data.test": data_files["test"]})["best"]["step"] == 3
    assert "5 unseen rows" in make_report([folder]).read_text()
    assert train_on_gloo(config).record["best"]["step"] == 6
    page = make_report([folder]).read_text()
    assert "No blind test" in page and "exact_match" not in page
