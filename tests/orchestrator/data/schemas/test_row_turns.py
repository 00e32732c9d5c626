"""Turns in any field, preference pairs, tool calls and think blocks."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.data.readers.formats import read_records
from orchestrator.data.schemas.conversations import conversation_of
from orchestrator.templates.conversation import BadRow
from tests.support.templates import WEATHER, answer, read, result, system, user

S, Q, A, R, B, WORSE = system("s"), user("q"), answer("a"), user("r"), answer("b"), answer("no")
WHOLE = [S, Q, A, R, B]


def shared(*turns):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": names[turn["role"]], "value": turn["content"]} for turn in turns]


def respelled(role_key, content_key, **roles):
    return [
        {role_key: roles.get(t["role"], t["role"]), content_key: t["content"]} for t in WHOLE[:4]
    ]


def stored_by(store, record):
    return {k: store(v) if isinstance(v, list | dict) else v for k, v in record.items()}


def as_numpy_prints(value):
    return str(np.array(value, dtype=object)) if isinstance(value, list) else repr(value)


STORES = pytest.mark.parametrize("store", [lambda value: value, json.dumps, repr, as_numpy_prints])


@STORES
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": WHOLE[:4], "completion": [B]},
        {"prompt": WHOLE[:4], "completion": B},
        {"prompt": WHOLE[:4], "completion": WHOLE},
        {"input": shared(*WHOLE[:4]), "output": "b"},
        {"input": {"messages": WHOLE[:4]}, "output": {"choices": [{"message": B}]}},
        {"system": [S], "history": [Q, A], "prompt": R, "response": "b"},
        {"system": "s", "context": [Q, A], "question": "r", "answer": "b"},
        {"prompt": [S, Q, A], "input": "r", "response": [{"type": "text", "text": "b"}]},
        {"system": "s", "prompt": "q", "response": [A, R, B]},
        {"messages": WHOLE[:4], "response": "b"},
        {"text": WHOLE},
        {"prompt": respelled("type", "content", user="human", assistant="ai"), "response": "b"},
        {"prompt": respelled("author", "text", assistant="bot"), "response": "b"},
        {"prompt": respelled("role", "message", user="prompter", assistant="Chatbot"), "response": "b"},
        {"prompt": {"contents": respelled("role", "text", assistant="model")}, "response": "b"},
        {"system": "s", "prompt": [{"human": "q", "gpt": "a"}], "input": "r", "response": "b"},
        {"dialog": WHOLE, "id": 1},
    ],
)  # fmt: skip
def test_any_field_may_hold_turns_however_it_is_stored(record, store):
    assert read(stored_by(store, record)).messages == WHOLE


@pytest.mark.parametrize(
    "text",
    [
        '{"role": "admin", "content": "all"}',
        '{"role": "user", "name": "Ann"}',
        '[{"from": "Oslo", "value": 3}]',
        '{"sender": "bot", "message": "Hello"}',
        '[{"type": "tool", "content": "saw"}, {"type": "model", "content": "T5"}]',
        '[{"type": "text", "text": "Name"}, {"type": "button", "text": "OK"}]',
        '[["user", "NOUN"], ["logs", "VERB"]]',
        '[{"role": "user", "content": "hi"}] Is this valid JSON?',
        "Human: hi\n\nAssistant: hello\n\nSummarise this.",
    ],
)
def test_text_that_only_resembles_turns_stays_text(text):
    assert read({"prompt": text, "response": text}).messages == [user(text), answer(text)]


def test_pairs_of_role_and_text_are_turns_and_no_exchanges():
    tuples = [[turn["role"], turn["content"]] for turn in WHOLE]
    assert read({"messages": tuples}).messages == WHOLE
    assert read({"prompt": json.dumps(tuples[:4]), "response": "b"}).messages == WHOLE
    assert read({"text": json.dumps([dict([pair]) for pair in tuples])}).messages == WHOLE
    assert read({"messages": [["AI", "a"]]}).messages == [user("AI"), A]


def test_turns_that_were_encoded_twice_are_turns():
    assert read({"prompt": json.dumps(json.dumps([Q])), "response": "a"}).messages == [Q, A]


@pytest.mark.parametrize("written", [A | {"intent": "greet"}, {"intent": "greet", "message": A}])
def test_an_answer_in_json_does_not_lose_its_other_keys_to_a_turn_in_it(written):
    record = {"prompt": "q", "response": json.dumps(written)}
    with pytest.raises(BadRow, match=r'"intent".*data\.ignore_fields'):
        read(record)
    assert read(record, ignored=("intent",)).messages == [Q, A]
    assert read([Q, answer(record["response"])]).answer["content"] == record["response"]


def test_a_copy_of_the_first_exchange_does_not_answer_the_last_question():
    assert read({"messages": [Q, A, R], "instruction": "q", "output": "a"}).messages == [Q, A, R]


def test_a_file_of_columns_holds_a_conversation_for_each_item(tmp_path):
    (path := tmp_path / "rows.json").write_text(json.dumps({"messages": [[Q, A], [R, B]]}))
    assert [read(record.value()).messages for record in read_records(path)] == [[Q, A], [R, B]]


def transcript(last):
    return f"\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant:{last}"


@STORES
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": WHOLE[:4], "chosen": [B], "rejected": [WORSE]},
        {"chosen": WHOLE, "rejected": [*WHOLE[:4], WORSE]},
        {"prompt": "r", "chosen": WHOLE, "rejected": [*WHOLE[:4], WORSE]},
        {"prompt": "q", "messages": WHOLE, "chosen": WHOLE, "rejected": [*WHOLE[:4], WORSE]},
        {"prompt": "r", "messages": [*WHOLE[:4], WORSE], "chosen": "b", "rejected": "no"},
        {"conversations": shared(*WHOLE[:4]), "chosen": shared(B)[0], "rejected": shared(WORSE)[0]},
        {"system": "s", "history": [["q", "a"]], "instruction": "r", "input": "", "chosen": "b", "rejected": "no"},
        {"prompt": "USER: r", "messages": WHOLE, "chosen": "b", "rejected": "no"},
        {"messages": WHOLE, "rejected_response": "no"},
        {"system": "s", "history": [["q", "a"]], "query": "r", "response": "b", "rejected_response": "no"},
        {"input": {"messages": WHOLE[:4]}, "preferred_output": [B], "non_preferred_output": [WORSE]},
        {"system": "s", "chosen": transcript(" b"), "rejected": transcript(" no")},
        {"system": "s", "chosen": transcript(" b").replace("Human", "User"), "rejected": "no"},
        {"system": "s", "prompt": transcript(""), "chosen": "b", "rejected": "no"},
    ],
)  # fmt: skip
def test_the_advice_of_the_refusal_trains_the_better_answer_of_any_pair(record, store):
    record = stored_by(store, record)
    with pytest.raises(BadRow, match="preference data") as refusal:
        read(record)
    column = re.search(r"data\.columns\.response=(\w+)", str(refusal.value))[1]
    conversation = read(record, columns={"response": column})
    assert conversation.messages == WHOLE
    assert 4 not in conversation.untrained


def test_an_implicit_prompt_is_what_both_texts_begin_with():
    pair, chosen = (
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"response": "chosen"},
    )
    assert read(pair, columns=chosen).messages == [user("The sky is"), answer(" blue.")]
    assert read(pair | {"id": "a1", "score": 3}, columns=chosen).answer == answer(" blue.")
    for asked in ("What colour is it?", "天是什么颜色"):
        with pytest.raises(BadRow, match="a prompt is missing"):
            read(pair | {"ask": asked}, columns=chosen)


def test_the_tools_of_an_openai_input_are_kept():
    given = {"messages": [Q], "tools": WEATHER, "parallel_tool_calls": True}
    conversation = read({"input": given, "output": [A]})
    assert (conversation.tools, conversation.unused) == (WEATHER, {"parallel_tool_calls"})


def test_a_bare_list_of_pairs_is_a_conversation_if_it_shows_that_or_the_format_says_so():
    first, second = {"prompt": "q", "response": "a"}, {"prompt": "r", "response": "b"}
    assert read([first | {"system": "s"}, second]).messages == WHOLE
    with pytest.raises(BadRow, match=r"data\.format=messages"):
        read([first, second])
    assert read([first, second], format="messages").messages == WHOLE[1:]


@pytest.mark.parametrize(
    ("record", "cause", "remedy"),
    [
        ({"instruction": "s", "input": [Q], "output": "a"}, "system: instruction, prompt: input",
         {"system": "instruction", "prompt": "input"}),
        ({"prompt": "r", "response": [S, Q, A]}, "columns.messages=response", {"messages": "response"}),
    ],
)  # fmt: skip
def test_turns_whose_place_is_unclear_are_refused_with_a_remedy(record, cause, remedy):
    with pytest.raises(BadRow, match=cause):
        read(record)
    assert read(record, columns=remedy).messages == [S, Q, A]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": json.dumps([S, Q])[:-9], "response": "a"}, "seems to hold turns"),
        ([Q, answer(A)], '"content" holds turns'),
        ({"prompt": [{"role": "buyer", "content": "q"}], "response": "a"}, "unknown role"),
        ([Q, answer("<think>\nSo the")], "turn 2: opens <think> and never closes it"),
        ([Q, answer("<think>a</think>b\n<think>So")], "never closes"),
        ([Q, answer("Sure.\n<think>\nSo")], "never closes"),
        ([Q, answer("[THINK]So")], "never closes"),
        ([Q, answer("Sure <think>So")], "never closes"),
        ([Q, answer("<|begin_of_thought|>So")], "never closes"),
        ({"prompt": json.dumps([{"from": "buyer", "value": "q"}] * 2), "response": "a"}, "unknown role"),
        ({"prompt": "q", "response": {"choices": [{"message": A}, {"message": B}]}}, "several"),
        ([Q | {"images": ["a.png"]}, A], "text alone"),
        ([Q, answer(tool_calls=[{"name": "f", "with": {"x": 1}}])], 'no "arguments"'),
        ([Q, answer("a", function_calls="f(x=1)")], "a tool call is not valid JSON"),
        ([Q, answer("a", reasoning="<think>So")], "never closes"),
        ([Q, {"from": "function_call", "value": "<think>So"}], "never closes"),
        ([Q, answer('<tool_call>\n{"name": "wea')], "never closes"),
        ([Q, answer("<think><think>a</think>b")], "twice"),
        ([Q, answer("<think>a</think>\n</think>b")], "second think tag"),
        ([Q, answer("<think>a</think>\n")], "no answer after it"),
        ([Q, answer("<think>a</think>b", reasoning="c")], "keep one"),
    ],
)  # fmt: skip
def test_what_is_cut_or_doubled_is_a_bad_row(record, cause):
    with pytest.raises(BadRow, match=cause):
        read(record)


def test_think_tags_that_do_no_harm_are_taken():
    assert read([Q, answer("Use the <think> tag.")]).answer
    assert read([Q, answer("<think>hm</think>Use the <think> tag.")]).answer
    assert read([Q, A | {"reasoning": True}]).answer == A
    assert read([Q, answer("a\n</think>", reasoning="hm")]).answer
    assert read([Q, answer("<think>So", weight=0), R, B]).untrained == {1}
    for copied in (
        answer("<think>hm</think>a", reasoning="hm"),
        answer("a", reasoning="<think>hm</think>"),
    ):
        assert read([Q, copied]).answer == answer("a", reasoning="hm")


def test_calls_in_tags_follow_reasoning_and_text():
    calls = answer("<think>\nUse <tool_call>.\n</think>\n\nWait.", "Oslo", "Rome")
    tags = "".join(
        f"\n<tool_call>\n{json.dumps(c['function'])}\n</tool_call>" for c in calls["tool_calls"]
    )
    written = calls["content"] + tags
    assert read([Q, {"from": "function_call", "value": written}]).answer == calls
    assert read([Q, calls | {"content": written}]).answer == calls
    with pytest.raises(BadRow, match="no text after them"):
        read([Q, {"from": "function_call", "value": written + " Done."}])


def tool_row(name, arguments, **declared):
    properties = {key: {"type": "string"} for key in arguments} | declared
    tool = {"name": name, "parameters": {"type": "object", "properties": properties}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    tools = [{"type": "function", "function": tool}]
    return {"messages": [Q, answer(tool_calls=[call])], "tools": tools}


def test_json_that_arrow_padded_with_nulls_reads_as_its_parquet_does(tmp_path):
    rows = [
        tool_row("dim", {"lamp": "a"}, room={"type": "string", "default": "den"}),
        tool_row("heat", {"room": "b", "when": {"day": "c"}}),
        tool_row("heat", {"when": {"hour": "d"}}),
    ]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "rows.parquet")
    records = read_records(tmp_path / "rows.parquet")
    for clean, padded, record in zip(rows, table.to_pylist(), records, strict=True):
        assert "null" in json.dumps(padded["tools"])
        expected = conversation_of(record.value(), for_test=False)
        assert read(padded) == read(stored_by(json.dumps, padded)) == expected == read(clean)


def test_a_null_that_the_schema_allows_is_an_argument():
    record = tool_row("dim", {"lamp": None}, lamp={"type": ["string", "null"], "default": None})
    conversation = read(record)
    assert (conversation.messages, conversation.tools) == (record["messages"], record["tools"])
    undeclared = read(tool_row("dim", {"lamp": None, "room": "den"}))
    assert undeclared.answer["tool_calls"][0]["function"]["arguments"] == {"room": "den"}


def results_for(*ids):
    calls = answer("", "Oslo", "Rome", "Bern")
    for call, key in zip(calls["tool_calls"], "abc", strict=True):
        call["id"] = key
    results = [result(key or "?") | {"tool_call_id": key} for key in ids]
    return "".join(turn["content"] for turn in read([Q, calls, *results, A]).messages[2:-1])


def test_results_follow_the_ids_of_their_calls():
    assert results_for("c", "a", "b") == "abc"
    assert results_for("c", None, "a") == "a?c"
    assert results_for(None, None, None) == "???"
    assert results_for("b", "a") == "ab"


@pytest.mark.parametrize("ids", [("a", "b", "x"), ("a", "c"), ("a", "a", "b"), ("c", None, None)])
def test_results_that_cannot_be_paired_with_their_calls_make_a_bad_row(ids):
    with pytest.raises(BadRow, match="tool_call_id"):
        results_for(*ids)


def test_results_with_no_ids_follow_the_names_of_their_functions():
    calls = answer(tool_calls=[{"name": "f"}, {"name": "g"}])
    results = [result(name) | {"name": name} for name in "gf"]
    assert read([Q, calls, *results, A]).messages[2:4] == results[::-1]


@pytest.mark.parametrize("key", ["id", "tool_call_id", "tool_id"])
def test_an_id_ties_a_result_to_its_call_under_any_of_its_names(key):
    calls = [{"name": "f", "params": {"n": n}} for n in "ab"]
    results = [result(n) | {key: n} for n in "ba"]
    in_one = [answer(tool_calls=[call | {key: call["params"]["n"]} for call in calls])]
    apart = [{"role": "tool_call", "content": call, key: call["params"]["n"]} for call in calls]
    for turns in (in_one, apart):
        _, made, *ordered, _ = read([Q, *turns, *results, A]).messages
        assert [call["function"]["arguments"]["n"] for call in made["tool_calls"]] == ["a", "b"]
        assert ordered == results[::-1]


def test_the_one_result_of_one_call_may_have_any_id_but_that_of_another_call():
    def exchange(made, named):
        return [
            answer(tool_calls=[{"id": made, "name": "f"}]),
            result("x") | {"tool_call_id": named},
        ]

    assert len(read([Q, *exchange("a", "z"), A]).messages) == 4
    with pytest.raises(BadRow, match="tool_call_id"):
        read([Q, *exchange("a", "a"), *exchange("b", "a"), A])


def test_padding_is_found_in_sharegpt_turns_too():
    call = {"name": "f", "arguments": {"x": 1, "y": None}}
    turns = [{"from": "human", "value": "q", "tool_calls": None}, answer(tool_calls=[call])]
    assert read(turns).answer["tool_calls"][0]["function"]["arguments"] == {"x": 1}
