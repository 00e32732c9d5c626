"""`raysft eval`."""

import json

import pytest

from orchestrator import InputError
from tests.support.cli import raysft
from tests.support.runs import Run, evaluate_on_gloo
from tests.support.tiny import chat, write_jsonl

BRIEF = "blind_test.max_new_tokens=1"


def test_eval_tests_again_on_another_file(make_config, copy_of_run, tmp_path, capsys, tiny_model):
    run = copy_of_run(make_config())
    other = write_jsonl(
        tmp_path / "other.jsonl", [chat(f"unseen {n}", gold={"code": "A"}) for n in "ab"]
    )
    result = raysft(capsys, "eval", run.folder, "--data", other, BRIEF, "--json")
    scores = json.loads(result.out)
    assert (result.status, scores["rows"], scores["adapter"]["code.accuracy"]) == (0, 2, 0)
    assert "'code', which no training answer has" in result.err
    assert Run(run.folder).record == run.record
    assert raysft(capsys, "eval", run.folder).status == 2
    with pytest.raises(InputError, match="not the base"):
        evaluate_on_gloo(run.folder, {"data.test": other, "model.path": tiny_model("mistral")})


def test_what_a_scorer_prints_stays_out_of_the_json(
    make_config, copy_of_run, data_files, tmp_path, capfd
):
    run = copy_of_run(make_config())
    (scorer := tmp_path / "scorer.py").write_text(
        "import os\ndef score(answer, row): print('own'); return os.system('echo child')"
    )
    result = raysft(
        capfd,
        "eval",
        run.folder,
        "--data",
        data_files["test"],
        BRIEF,
        f"blind_test.scorer={scorer}:score",
        "--json",
    )
    assert json.loads(result.out)["rows"] == 5
    assert {"own", "child"} <= set(result.err.splitlines())
