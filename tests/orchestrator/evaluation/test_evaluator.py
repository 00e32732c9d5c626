"""The blind test as a run and `raysft eval` take it."""

import json
import shutil
from dataclasses import replace

import pytest

from orchestrator import InputError, evaluate
from orchestrator.config.blind_test_section import FieldRule
from orchestrator.evaluation import answering as asking
from orchestrator.evaluation.gold import never_given, unplaced_keys
from orchestrator.evaluation.regression import Reply
from orchestrator.evaluation.scoring import Question, Rubric, mark
from orchestrator.workflows.report import make_report
from tests.support import gloo
from tests.support.cli import raysft
from tests.support.tiny import CHATML, chat, read_jsonl, write_jsonl
from trainers.job import AnswerJob

BRIEF = "blind_test.max_new_tokens=3"


def first_exchange(path, change=str):
    prompt, answer = (turn["content"] for turn in read_jsonl(path)[0]["messages"][:2])
    return chat(change(prompt), answer)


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
    alone = evaluate(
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
    assert evaluate(folder, {"data.test": data_files["test"]})["best"]["step"] == 3
    assert "5 unseen rows" in make_report([folder]).read_text()
    assert train_on_gloo(config).record["best"]["step"] == 6
    page = make_report([folder]).read_text()
    assert "No blind test" in page and "exact_match" not in page


def test_a_scorer_cannot_change_the_row():
    def scorer(_answer, row):
        row["gold"]["code"] = "changed"
        return len(row["messages"].pop()["content"])

    record = chat("disk", "full", gold={"code": "A"})
    question = Question("t.jsonl:1", record, record["messages"][:1], "full", record["gold"])
    first, second = (mark(question, '{"code": "A"}', False, Rubric(scorer=scorer)) for _ in "12")
    assert first == second and second.scores["all_fields"] == 1
    assert record == chat("disk", "full", gold={"code": "A"})


def test_a_gold_key_that_is_no_field_of_any_answer_is_left_out():
    gold, answer = {"code": "A", "keyword": "restart"}, '{"code": "A", "never": "restart it"}'
    question, trained = Question("t.jsonl:1", {}, [], None, gold), ["code", "never"]
    keys = unplaced_keys([question], Rubric(), trained)
    assert never_given(keys, [answer, 'As asked: {"keyword": "x"}']) == []
    scores = mark(question, answer, False, Rubric(unscored=never_given(keys, [answer]))).scores
    assert scores["all_fields"] == 1 and "keyword.accuracy" not in scores

    referenced = replace(question, reference=json.dumps(gold))
    assert unplaced_keys([referenced], Rubric(), trained) == []
    with pytest.raises(InputError, match=r"fields\.keyword: .*'nevr'.* They have code, never"):
        unplaced_keys([question], Rubric({"keyword": FieldRule(equals="nevr")}), trained)


@pytest.mark.parametrize(
    ("text", "fields_right", "undecided"),
    [
        ('{"code": "A"}\n\n\n', 1, True),
        ('{"code', 0, True),
        ('<think>Perhaps {"code": "A"}', 0, True),
        ("<think>Hm.</think>The code is", 0, False),
    ],
)
def test_an_answer_that_was_cut_off_is_never_exact(text, fields_right, undecided):
    question = Question("t.jsonl:1", {}, [], '{"code": "A"}', None)
    scores = mark(question, text, True, Rubric()).scores
    assert (scores["exact_match"], scores["all_fields"]) == (0, fields_right)
    assert Reply(question, text, True).undecided == undecided


def test_a_model_that_is_still_thinking_gets_more_room(
    make_config, train_on_gloo, tmp_path, monkeypatch
):
    rooms, run = [], gloo.GlooPool.run

    def noting(pool, job, *others):
        rooms.extend([job.max_new_tokens] if isinstance(job, AnswerJob) else [])
        return run(pool, job, *others)

    monkeypatch.setattr(gloo.GlooPool, "run", noting)
    monkeypatch.setattr(asking, "THINKING_TOKENS", 7)
    (template := tmp_path / "t.jinja").write_text(
        CHATML.replace("assistant\n", "assistant\n<think>\n")
    )
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat(f"pod {n}", "red") for n in range(9)])
    test = write_jsonl(tmp_path / "test.jsonl", [chat("disk", "red")])
    settings = (
        f"model.template={template}",
        f"data={{train: {rows}, validation: null, test: {test}}}",
    )
    finished = train_on_gloo(make_config(*settings))
    scores = finished.record["blind_test"]
    assert rooms[-2:] == [scores["max_new_tokens"], scores["max_new_tokens"] + 7]
    assert scores["undecided"]["base"] == 1
    assert finished.predictions[0]["base"].startswith("<think>")
