"""Every usual shape of preference data gives the same two conversations."""

import pytest

from orchestrator.data.layout import AUTO, Layout
from orchestrator.data.preparation import prepare_data
from orchestrator.data.schemas.pairs import pair_of
from orchestrator.models.model import open_model
from orchestrator.templates.conversation import BadRow
from tests.support.tiny import write_jsonl
from trainers.batching.tokens import TokenFile


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, GOOD, BAD = turn("user", "Is it full?"), turn("assistant", "Yes."), turn("assistant", "No.")
TEXTS = {"chosen": "Yes.", "rejected": "No."}
GPT = {side: {"from": "gpt", "value": text} for side, text in TEXTS.items()}
WHOLE = {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}
SHAPES = {
    "TRL's explicit prompt": {"prompt": "Is it full?", **TEXTS},
    "TRL's explicit turns": {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
    "TRL's implicit turns": WHOLE,
    "UltraFeedback": {"prompt": "Is it full?", "messages": [ASK, GOOD], **WHOLE, "score_chosen": 8.0},
    "HH": {side: f"\n\nHuman: Is it full?\n\nAssistant: {text}" for side, text in TEXTS.items()},
    "LLaMA-Factory's Alpaca": {"instruction": "Is it full?", "input": "", **TEXTS},
    "LLaMA-Factory's ShareGPT": {"conversations": [{"from": "human", "value": "Is it full?"}], **GPT},
    "ms-swift's response": {"messages": [ASK, GOOD], "rejected_response": "No."},
    "ms-swift's query": {"query": "Is it full?", "response": "Yes.", "rejected_response": "No."},
    "ms-swift's messages": {"messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]},
    "OpenAI": {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
}  # fmt: skip


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape(shape):
    chosen, rejected, fork = pair_of(SHAPES[shape], AUTO)
    assert (chosen.messages, rejected.messages, fork) == ([ASK, GOOD], [ASK, BAD], 1)


def test_fields_of_other_names():
    layout = Layout(columns={"prompt": "q", "chosen": "a", "rejected": "b"})
    chosen, rejected, _ = pair_of({"q": "Is it full?", "b": "No.", "a": "Yes."}, layout)
    assert (chosen.messages, rejected.messages) == ([ASK, GOOD], [ASK, BAD])


def test_only_the_turns_after_the_shared_ones_are_trained_with_their_calls_and_reasoning():
    call = {"type": "function", "function": {"name": "df", "arguments": {"disk": "a"}}}
    calling = turn("assistant", "", tool_calls=[call], reasoning_content="Look.")
    earlier, tools = [ASK, BAD, ASK], [{"type": "function", "function": {"name": "df"}}]
    better = [*earlier, calling, turn("tool", "100%"), GOOD]
    pair = pair_of({"tools": tools, "chosen": better, "rejected": [*earlier, BAD]}, AUTO)
    assert pair.chosen.untrained == pair.rejected.untrained == {1}
    assert pair.asked.answer["reasoning_content"] == "Look." and pair.asked.answer["tool_calls"]
    assert len(pair.chosen.messages) == 6 and pair.rejected.tools == tools


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [ASK, GOOD]}, "no rejected answer.*train.objective=sft"),
        (
            {"prompt": "Is it full?", "chosen": "", "rejected": "No."},
            '"chosen" is missing or empty',
        ),
        (
            {"prompt": "Is it full?", "chosen": "Yes.", "rejected": ""},
            '"rejected" is missing or empty',
        ),
        ({"prompt": "Is it full?", "rejected": "No."}, "missing"),
        ({"chosen": [ASK, GOOD], "rejected": [turn("user", "Why?"), BAD]}, "differ in turn 1"),
        ({"chosen": [ASK, GOOD, ASK], "rejected": [ASK, BAD]}, "should end in the assistant's"),
    ],
)
def test_what_is_no_pair(row, cause):
    with pytest.raises(BadRow, match=cause):
        pair_of(row, AUTO)


def test_the_audit_finds_equal_answers_and_a_preference_for_length(make_config, tmp_path, capsys):
    rows = [
        {"prompt": "disk " * n + "full", "chosen": "the disk is full", "rejected": "node"}
        for n in range(30)
    ]
    rows[4]["rejected"], rows[9]["rejected"] = rows[4]["chosen"], "node " * 200
    file = write_jsonl(tmp_path / "pairs.jsonl", rows)
    keys = [f"data.{name}={file}" for name in ("train", "validation")]
    config = make_config(*keys, "train.objective=dpo", "data.max_length=100", "data.overlong=drop")
    data = prepare_data(config, open_model(config))
    found = data.summary()["train"]
    assert found["audit"]["pairs"] == {
        "equal": 1, "equal_examples": [f"{file}:5"], "chosen_longer": 28, "chosen_shorter": 0,
    }  # fmt: skip
    assert (found["dropped"], found["split_by_turn"], found["unused_fields"]) == (1, 0, {})
    assert len(TokenFile(data.train.tokens).lengths) == 2 * 29
    said = " ".join("".join(capsys.readouterr()).split())
    assert "same tokens in both answers" in said and "longer one in 100%" in said
