import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.layout import KNOWN_NAMES
from orchestrator.templates.conversation import BadRow
from tests.support.templates import read
from tests.support.tiny import chat

SYSTEM = {"role": "system", "content": "s"}
TURNS = chat("q", "a", "r\ni", "b")["messages"]
SHARED = [
    {"from": f, "value": t["content"]} for f, t in zip(["human", "gpt"] * 2, TURNS, strict=True)
]
FUNCTION = {"name": "f", "arguments": {"x": 1}}
CALL = {"type": "function", "function": FUNCTION}
TOOL = {"name": "f", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, *TURNS], "prompt": "q", "id": 3},
        [SYSTEM, *TURNS],
        {"Messages": [{"Role": t["role"].upper(), "Content": t["content"]} for t in [SYSTEM, *TURNS]]},
        {"messages": [{**t, "content": [{"type": "text", "text": t["content"]}]} for t in [SYSTEM, *TURNS]]},
        {"messages": json.dumps(TURNS), "system": "s"},
        {"messages": repr(TURNS), "System Prompt": "s", "tools": "[]", "images": []},
        {"conversations": SHARED, "system": "s", "messages": None},
        {"conversation": [{"human": "q", "assistant": "a"}, {"human": "r\ni", "assistant": "b"}], "system": "s"},
        {"instruction": "r", "input": "i", "output": "b", "system": "s", "history": [["q", "a"]], "text": "all"},
        {"instruction": "r", "context": "i", "response": "b", "system": "s", "history": '[["q", "a"]]'},
        {"query": "r\ni", "response": "b", "system": "s", "history": [["q", "a"]], "output": ""},
        {"input": "r\ni", "output": "b", "systemPrompt": "s", "history": TURNS[:2]},
    ],
)  # fmt: skip
def test_every_schema_gives_the_same_conversation(row):
    assert read(row) == read({"messages": [SYSTEM, *TURNS]})
    assert read(row).messages == [SYSTEM, *TURNS]


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("42", "42"),
        ("2.50", "2.50"),
        ("1e3", "1e3"),
        ("true", "true"),
        ('{"é": [1]}', '{"é": [1]}'),
    ],
)
def test_an_answer_that_is_no_string_is_trained_as_it_was_written(written, text):
    assert read(f'{{"prompt": "q", "completion": {written}}}').answer["content"] == text
    assert read(json.dumps(chat("q", "?")).replace('"?"', written)).answer["content"] == text


@pytest.mark.parametrize(
    "turns",
    [
        [{"role": "assistant", "content": None, "tool_calls": [CALL, CALL]}],
        [{"role": "assistant", "tool_calls": json.dumps([FUNCTION, FUNCTION])}],
        [{"from": "function_call", "value": json.dumps([FUNCTION, FUNCTION])}],
        [{"role": "tool_call", "content": json.dumps(FUNCTION)}] * 2,
        [{"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(FUNCTION)}] * 2}],
        [{"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"x": 1}}] * 2}],
    ],
)  # fmt: skip
def test_tool_calls_in_any_spelling_become_one_turn(turns):
    result = {"from": "observation", "value": [{"type": "x"}]}
    conversation = read({"messages": [TURNS[0], *turns, result], "tools": json.dumps([TOOL])})
    assert conversation.tools == [{"type": "function", "function": TOOL}]
    assert conversation.messages[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": '[{"type": "x"}]'},
    ]


def test_reasoning_is_a_field_unless_it_was_written_inline():
    parts = [{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "a"}]
    for turn in ({"content": parts}, {"content": "a", "thinking": "hm"}):
        answer = read([TURNS[0], {"role": "assistant", **turn}]).answer
        assert answer == {"role": "assistant", "content": "a", "reasoning_content": "hm"}
    inline = {"from": "function_call", "value": f"<think>hm</think>\n{json.dumps(FUNCTION)}"}
    assert read([TURNS[0], inline]).answer["content"] == "<think>hm</think>\n"


def test_which_answers_are_trained():
    for mark in ({"weight": 0}, {"loss": False}, {"loss_weight": 0.0}):
        marked = [TURNS[0], TURNS[1] | mark, *TURNS[2:]]
        assert read({"messages": marked, "system": "s"}).untrained == {2}
        assert read(marked).messages == TURNS
    assert read(TURNS).untrained == set()
    assert read(TURNS, last_only=True).untrained == {1}
    trl = read({"prompt": TURNS[:3], "completion": TURNS[3:]})
    assert (trl.messages, trl.untrained) == (TURNS, {1})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "preference data.*response=chosen"),
        ({"messages": TURNS, "rejected_response": "b"}, "preference data"),
        ({"prompt": "q", "completion": "a", "label": False}, "preference data"),
        ({"messages": TURNS, "images": ["a.png"]}, '"images".*text alone'),
        (chat([{"type": "image_url", "image_url": {}}], "a"), 'turn 1: .*"image_url".*text alone'),
        ({"prompt": "q", "output": "a", "response": "b"}, 'both "output" and "response"'),
        ({"messages": TURNS, "conversations": SHARED[:2]}, 'both "messages" and "conversations"'),
        ({"text": "q", "label": 1}, "ambiguous.*response: label"),
        ({"prompt": "q", "Prompt": "r", "response": "a"}, "twice"),
        ({"messages": [SYSTEM, *TURNS], "system": "t"}, "keep one"),
        ({"ticket": "q", "fix": "a"}, "it has ticket, fix.*data.columns"),
        ({"prompt": "q", "response": None}, "response is missing or null"),
        ({"instruction": None, "input": "", "output": "a"}, "a prompt is missing or null"),
        ('{"prompt": "q", "response": NaN}', "response is missing or null"),
        ({"prompt": "q", "response": ["a", "b"]}, "is a list"),
        ([TURNS[0], TURNS[1] | {"weight": 0.5}], "0 or 1, not 0.5"),
        ([TURNS[0], TURNS[1] | {"weight": 0}], "nothing to learn"),
        ([TURNS[0], {"from": "function_call", "value": "{oops"}], "turn 2: .*not valid JSON"),
    ],
)
def test_what_is_ambiguous_or_not_for_us_says_so(row, cause):
    with pytest.raises(BadRow, match=cause):
        read(row)


def test_a_named_format_or_column_settles_it():
    row = {"prompt": "q", "chosen": "a", "rejected": "b", "text": "t", "label": 1}
    assert read(row, columns={"response": "chosen"}).messages == TURNS[:2]
    assert read(row, format="text").text == "t"
    assert read(row, columns={"prompt": "text", "response": "label"}).answer["content"] == "1"
    apart = {"context": TURNS[:3], "reply": "b"}
    assert read(apart, columns={"messages": "context", "response": "reply"}).messages == TURNS
    with pytest.raises(BadRow, match='"instruction" is missing'):
        read(row, format="alpaca")


def test_a_test_row_needs_no_answer():
    row = read({"question": "q", "answer": "", "gold": '{"a": 1}'}, for_test=True)
    assert (row.prompt, row.answer, row.gold) == (TURNS[:1], None, {"a": 1})
    assert read(chat("q"), for_test=True, format="text").prompt == TURNS[:1]
    with pytest.raises(BadRow, match="asks nothing"):
        read({"text": "t"}, for_test=True)


WORDS = st.sampled_from(
    ["role", "content", "type", "text", "name", "function", "tool_calls", "from"]
)
ANYTHING = st.recursive(
    st.sampled_from([None, 1, 0.5, False, "", "a", "[", "user", "assistant", "tool_call", "text"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)
TURN = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", "tool_call"]), "content": ANYTHING},
    optional=dict.fromkeys(("tool_calls", "weight", "train_detail", "reasoning", "id"), ANYTHING),
)


@given(
    st.dictionaries(
        st.sampled_from([*sorted(KNOWN_NAMES), "chosen", "rejected", "loss_mask", "segments"]),
        ANYTHING | st.lists(TURN, max_size=3),
        max_size=3,
    ),
    st.booleans(),
    st.sampled_from([{}, {"response": "chosen"}]),
)
def test_any_row_is_a_well_formed_conversation_or_a_bad_row(row, for_test, columns):
    with suppress(BadRow):
        conversation = read(row, for_test, columns=columns)
        assert bool(conversation.messages) != bool(conversation.text)
        for turn in conversation.messages:
            assert turn["role"] in ("system", "user", "assistant", "tool")
            assert isinstance(turn["content"], str)
