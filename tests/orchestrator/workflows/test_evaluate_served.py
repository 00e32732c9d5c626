"""`raysft eval --endpoint`, against a server that replays a run's answers with one fault at a time."""

import json

import pytest
from transformers import AutoTokenizer

from orchestrator import InputError
from orchestrator.workflows.evaluate_served import evaluate_served
from tests.support.gloo import GlooPool
from tests.support.mock_servers import ChatModel

OWN = "the disk is full and the node is lost"


@pytest.fixture
def run(make_config, copy_of_run, data_files):
    """With answers that end, which those of a tiny model do not."""
    run = copy_of_run(
        make_config(
            f"data.test={data_files['test']}", "blind_test.max_new_tokens=6", "train.lr=2e-2"
        )
    )
    ended = {"scores": {side: {"cut_off": 0} for side in ("base", "adapter")}}
    lines = [
        line | ended | {"base": "I cannot say why.", "adapter": OWN} for line in run.predictions
    ]
    (run.folder / "predictions.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in lines)
    )
    return run


def serving(run, text, more_tokens=0, ending="stop", **options):
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "adapter")

    def reply(body):
        assert (body["temperature"], body["max_tokens"]) == (0, 6)
        tokens = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)[
            "input_ids"
        ]
        usage = {"prompt_tokens": len(tokens) + more_tokens}
        return {"message": {"content": text}, "finish_reason": ending, "usage": usage}

    return ChatModel(reply, **options)


@pytest.mark.parametrize(
    ("fault", "causes"),
    [
        ((OWN,), []),
        ((OWN.replace("lost", "last"),), []),
        ((OWN, 3), ["template"]),
        ((f"{OWN} user the", 0, "length"), ["stop_token"]),
        (("I cannot say.",), ["adapter"]),
        (("the disk the disk the disk",), ["quantization"]),
    ],
)
def test_the_likely_cause_is_named(run, fault, causes):
    with serving(run, *fault) as server:
        scores = evaluate_served(run.folder, (), server.url, new_pool=pytest.fail)
    assert ([cause.name for cause in scores.causes], scores.passed) == (causes, not causes)
    assert (scores.served["chrf"] == scores.adapter["chrf"]) == (fault[0] == OWN)


def test_other_prompts_are_first_answered_by_the_run_and_the_adapter_is_asked_by_name(
    run, data_files
):
    with serving(run, OWN, models=("base", "tuned")) as server:
        given = [f"data.test={{path: {data_files['test']}, rows: 2}}"]
        assert evaluate_served(run.folder, given, server.url, new_pool=GlooPool).rows == 2
    assert [body["model"] for body in server.bodies] == ["tuned"] * 2


def test_a_server_that_cannot_be_used_is_a_clear_error(run):
    with ChatModel(lambda _: 401, ("a", "b")) as server:
        with pytest.raises(InputError, match=r"has a, b\. Name one with --served-model"):
            evaluate_served(run.folder, (), server.url)
        with pytest.raises(InputError, match=r"test\.jsonl:1.*Set RAYSFT_ENDPOINT_API_KEY"):
            evaluate_served(run.folder, (), server.url, "a")
    with pytest.raises(InputError, match="cannot be reached"):
        evaluate_served(run.folder, (), server.url)
