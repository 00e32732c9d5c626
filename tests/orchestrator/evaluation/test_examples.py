"""What makes one item of a test, and what is measured of it, on real runs."""

import json

import pytest
import torch
from peft import PeftModel

from orchestrator import inspect_data
from orchestrator.data.preparation import prepare_test
from orchestrator.evaluation.eval_sets import task_set
from orchestrator.evaluation.evaluator import scoring_context
from orchestrator.evaluation.metrics import TEST, main_metric
from orchestrator.evaluation.predictions import Prediction
from orchestrator.evaluation.scoring import compare, score_row
from orchestrator.models.model import open_model
from orchestrator.runs.parts import TrainingAnswers
from tests.support import plain
from tests.support.templates import WEATHER, answer, result, user
from tests.support.tiny import chat, uneven_rows, write_jsonl


def test_rows_that_share_a_prompt_are_one_item_whose_loss_is_stock_pefts(
    make_config, train_on_gloo, tmp_path
):
    pairs = [("the disk", "is full"), ("a node", "is lost"), ("the disk", "is full " * 150)]
    listed = {"prompt": "the pod", "response": ["is slow", "is down"]}
    file = write_jsonl(tmp_path / "test.jsonl", [*(chat(*pair) for pair in pairs), listed])
    config = make_config(f"data.test={file}", "blind_test.max_new_tokens=3", "parallel.workers=2")
    run = train_on_gloo(config)
    scores = run.record["blind_test"]
    assert scores["rows"] == 3
    assert [len(line.get("references", "1")) for line in run.predictions] == [2, 1, 2]
    every = [*pairs, ("the pod", "is slow"), ("the pod", "is down")]
    rows = plain.encoded(
        config.model.path, write_jsonl(tmp_path / "all.jsonl", [chat(*p) for p in every])
    )
    with torch.no_grad():
        base = plain.mean_loss(model := plain.load_base(config.model.path), rows).item()
        tuned = plain.mean_loss(
            PeftModel.from_pretrained(model, run.folder / "adapter"), rows
        ).item()
    found = scores["base"]["loss"], scores["adapter"]["loss"], scores["gain"]["loss"]["gain"]
    assert found == pytest.approx((base, tuned, tuned - base), abs=1e-4)


def test_every_turn_of_a_conversation_with_tools_is_scored(make_config, tmp_path):
    turns = [user("Hi"), answer("Where?"), user("Rome, Oslo"), answer("", "Rome", "Oslo")]
    turns += [result("20"), result("5"), answer("Warm and cold.")]
    rows = [{"messages": turns, "tools": WEATHER}, {"messages": [*turns[:3], answer("Fine.")]}]
    config = make_config(f"data.test={write_jsonl(tmp_path / 'test.jsonl', rows)}")
    test = task_set(config, model := open_model(config), prepare_test(config, model), 0, None)
    assert [(one.row, len(one.prompt)) for one in test.examples] == [(0, 1), (0, 3), (0, 6), (1, 3)]
    context = scoring_context(
        config, model, test, TrainingAnswers(longest=0, fields=[], common_fields=[])
    )

    def calling(*cities):
        calls = ({"arguments": {"city": city}, "name": "weather"} for city in cities)
        return "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)

    base, tuned = (
        [
            score_row(Prediction(e, t, False), context, TEST)
            for e, t in zip(test.examples, texts, strict=True)
        ]
        for texts in (
            [calling("Rome"), calling("Rome", "Bonn"), "So.", ""],
            ["?", calling("Oslo", "Rome"), "So.", ""],
        )
    )
    scores = compare(base, tuned)
    assert (scores.rows, scores.turns, main_metric(scores)) == (2, 4, "tool_call")
    names = ("tool_name", "tool_call", "unwanted_call")
    assert [[side[name] for name in names] for side in (scores.base, scores.adapter)] == [
        [1, 0, 0.5],
        [1, 1, 0],
    ]


def test_a_share_of_the_prompts_is_held_out_for_the_test_also_on_a_resume(
    make_config, train_on_gloo, tmp_path
):
    file = write_jsonl(tmp_path / "rows.jsonl", uneven_rows(20, 5) * 2)
    keys = [f"data.train={file}", "data.validation=null", "data.test_fraction=0.2"]
    config = make_config(*keys, "blind_test.max_new_tokens=2")
    train_on_gloo(config, pause_at=3)
    run = train_on_gloo(config)
    assert [split["kept"] for split in run.record["data"].values()] == [30, 2, 8]
    assert (run.record["blind_test"]["rows"], run.record["blind_test"]["seen_rows"]) == (4, 0)


def test_prompts_that_share_only_a_pattern_are_no_leaks(make_config, tmp_path):
    def row(price, answer=None):
        slots = (
            "name[Aromi], eatType[coffee shop], food[Chinese], area[city centre], near[The Mill]"
        )
        return chat(
            f"{slots}, rating[high], familyFriendly[yes], price[{price}]",
            answer or f"It is {price}.",
        )

    train = write_jsonl(tmp_path / "train.jsonl", [row("low"), *uneven_rows(9, 1)])
    test = write_jsonl(tmp_path / "test.jsonl", [row("high"), row("small", "It is low.")])
    leaks = inspect_data(make_config(f"data.train={train}", f"data.test={test}"))["test"]["audit"][
        "near_leaks"
    ]
    assert (leaks["count"], leaks["examples"][0][0]) == (1, f"{test}:2")
