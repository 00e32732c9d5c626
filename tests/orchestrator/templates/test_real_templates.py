"""The prefix rule on the makers' own templates, read from the trl wheel."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.templates.conversation import BadRow
from orchestrator.templates.replies import final_text
from tests.support.templates import (
    WEATHER,
    answer,
    real,
    real_text,
    result,
    row,
    spans,
    system,
    trained,
    user,
)

EVERY_FALLBACK = {"system", "tools", "calls", "results", "reasoning"}
# For each template: its arguments, and what it has no place for.
TEMPLATES = {
    "qwen3": ({}, set()),
    "qwen3_5_think": ({}, set()),
    "qwen3_5_nothink": ({"enable_thinking": True}, set()),
    "llama3": ({}, {"tools", "calls", "reasoning"}),
    "llama3_1": ({}, {"reasoning"}),
    "llama3_2": ({"date_string": "1 May"}, {"reasoning"}),
    "deepseek_r1_distill": ({}, {"tools", "calls"}),
    "deepseekv3": ({}, {"tools"}),
    "deepseekv3_v3": ({}, {"tools", "calls", "reasoning"}),
    "deepseekv3_v4": ({}, {"tools", "reasoning"}),
    "deepseekv3_v5": ({"thinking": True}, {"tools"}),
    "gemma": ({}, EVERY_FALLBACK),
    "gemma3": ({}, EVERY_FALLBACK - {"system"}),
    "gemma4_v5": ({"enable_thinking": True}, set()),
    "mistral": ({}, EVERY_FALLBACK - {"system"}),
    "mistral_v2": ({}, EVERY_FALLBACK - {"system"}),
    "mistral_v3": ({}, EVERY_FALLBACK),
    "mistral_medium_3_5": ({}, set()),
    "gptoss": ({}, set()),
    "smollm2": ({}, {"tools", "calls", "reasoning"}),
}
ONE_CALL_A_TURN = ("llama3_1", "llama3_2", "gptoss")
STRING_ARGUMENTS = ("deepseekv3", "deepseekv3_v4", "deepseekv3_v5")
ROWS = {
    "turns": row(system("Be brief."), user("One?"), answer("Uno."), user("Two?"), answer("Dos.")),
    "thinking": row(
        user("One?"),
        answer("Uno.", reasoning="Count first."),
        user("Two?"),
        answer("Dos.", reasoning="Count on."),
    ),
    "tools": row(
        system("Be brief."),
        user("Paris?"),
        answer("", "Paris"),
        result("sunny"),
        answer("Warm."),
        user("Rome?"),
        answer("", "Rome"),
        result("rainy"),
        answer("Wet.", reasoning="Rain is wet."),
        tools=WEATHER,
    ),
    "parallel": row(
        user("Both?"),
        answer("", "Paris", "Rome"),
        result("sunny"),
        result("rainy"),
        answer("Mixed."),
        tools=WEATHER,
    ),
}


def as_a_client_sends(name, message):
    turn = json.loads(json.dumps(message))
    if name == "gptoss" and "reasoning_content" in turn:
        turn["thinking"] = turn.pop("reasoning_content")
    for call in turn.get("tool_calls", ()) if name in STRING_ARGUMENTS else ():
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return turn


def check_prefix_rule(name, conversation):
    """Against the maker's text; or the saved one, for a row with what the maker's lacks."""
    arguments, lacks = TEMPLATES[name]
    template, messages = real(name, **arguments), conversation.messages
    held = {"tools"} if conversation.tools else set()
    for turn in messages:
        names = {"tool": "results", "tool_calls": "calls", "reasoning_content": "reasoning"}
        held |= {names.get(word, word) for word in (turn["role"], *turn)}
    prompts = [
        template.tokenizer.apply_chat_template(
            [as_a_client_sends(name, earlier) for earlier in messages[:index]],
            tools=conversation.tools,
            chat_template=template.text if held & lacks else real_text(name),
            add_generation_prompt=True,
            **arguments,
        )["input_ids"]
        for index, turn in enumerate(messages)
        if turn["role"] == "assistant"
    ]
    pairs = spans(template.training_sequences(conversation))
    assert [before for before, _ in pairs] == prompts
    assert all(own[-1] in template.stop_tokens for _, own in pairs)
    assert all(before.count(template.tokenizer.bos_token_id) <= 1 for before, _ in pairs) or (
        name == "smollm2"  # Its BOS is <|im_start|>.
    )
    return template, pairs


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_follows_the_prompt_of_inference_and_nothing_is_lost(name, kind):
    conversation = ROWS[kind]
    if kind == "parallel" and name in ONE_CALL_A_TURN:
        with pytest.raises(BadRow, match=r"single tool-calls|each call a turn of its own"):
            real(name).training_sequences(conversation)
        return
    template, pairs = check_prefix_rule(name, conversation)
    assert template.turns.dialect.lacks == TEMPLATES[name][1]
    answers = [turn for turn in conversation.messages if turn["role"] == "assistant"]
    given = [turn["content"] for turn in conversation.messages if turn["role"] != "assistant"]
    for turn, (_, own) in zip(answers, pairs, strict=True):
        cities = [call["function"]["arguments"]["city"] for call in turn.get("tool_calls", ())]
        text = template.decode(own)
        assert all(
            part in text for part in (turn["content"], turn.get("reasoning_content", ""), *cities)
        )
        assert not any(part in text for part in given)
    seen = template.decode(pairs[-1][0])
    assert all(part in seen for part in given)
    assert ("The sky now" in seen) == bool(conversation.tools)


@pytest.mark.parametrize("reasoning", [None, "Count first."])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_blind_test_finds_the_answer_in_what_the_model_learns_to_write(name, reasoning):
    template = real(name, **TEMPLATES[name][0])
    sequence = template.test_sequence(row(user("One?"), answer("Uno.", reasoning=reasoning)))
    assert final_text(template.decode(sequence.input_ids[sequence.labelled][:-1])) == "Uno."


TEXT = st.text("ab \n.é", max_size=6).map(lambda middle: f"{middle}a")


@settings(max_examples=60)
@given(
    st.sampled_from(list(TEMPLATES)),
    st.booleans(),
    st.lists(st.tuples(TEXT, TEXT, st.none() | TEXT, st.integers(0, 2)), min_size=1, max_size=3),
)
def test_the_rule_holds_whatever_the_turns_and_the_white_space(name, has_system, rounds):
    turns = [system("Be brief.")] * has_system
    for question, text, reasoning, calls in rounds:
        turns += [user(question), *[answer("", "Paris"), result(question)] * calls]
        turns.append(answer(text, reasoning=reasoning))
    check_prefix_rule(name, row(*turns, tools=WEATHER if any(r[3] for r in rounds) else None))


@pytest.mark.parametrize("name", TEMPLATES)
def test_spellings_of_reasoning_and_of_arguments_give_the_same_tokens(name):
    template = real(name, **TEMPLATES[name][0])

    def tokens(*turns):
        return spans(template.training_sequences(row(user("Paris?"), *turns, tools=WEATHER)))

    assert tokens(answer("<think>\nHm.\n</think>\n\nWarm.")) == tokens(
        answer("Warm.", reasoning="Hm.")
    )
    compact = answer("", "Paris")
    compact["tool_calls"][0]["function"]["arguments"] = '{"city":"Paris"}'
    assert tokens(compact, result("sunny"), answer("Warm.")) == tokens(
        answer("", "Paris"), result("sunny"), answer("Warm.")
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_saved_template_writes_plain_turns_as_the_makers_does(name):
    tokenizer, turns = real(name).tokenizer, ROWS["turns"].messages[1:4]
    options = {"tokenize": False, "add_generation_prompt": True}
    assert tokenizer.apply_chat_template(turns, **options) == tokenizer.apply_chat_template(
        turns, chat_template=real_text(name), **options
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("text", ["Uno.", "<think>\n\n</think>\n\nUno."])
def test_the_empty_think_block_is_there_and_not_trained(name, text):
    template, conversation = real(name, enable_thinking=False), row(user("One?"), answer(text))
    [(before, own)] = spans(template.training_sequences(conversation))
    assert template.decode(before).endswith("assistant\n<think>\n\n</think>\n\n")
    assert template.decode(own) == "Uno.<|im_end|>"
    assert template.remarks(conversation) == []


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_with_thinking_on_an_answer_without_reasoning_closes_the_block_and_is_remarked(name):
    conversation = row(user("One?"), answer("Uno."))
    assert "\n</think>\n\nUno." in trained(real(name), conversation)[0]
    assert "empty think block" in real(name).remarks(conversation)[0]
    assert real(name).remarks(ROWS["thinking"]) == []


@pytest.mark.parametrize(
    ("name", "arguments", "turns", "cause"),
    [
        ("qwen3", {"enable_thinking": False}, [answer("a", reasoning="b")], "turns thinking off"),
        ("deepseekv3_v5", {}, [answer("<think>b</think>a")], "turns thinking off"),
        ("gemma4_v10", {}, [answer("a", reasoning="b")], "turns thinking off"),
        ("llama3_1", {}, [answer("a", "Paris")], "text beside a tool call"),
        ("llama3_1", {}, [answer("", "Paris", reasoning="a")], "reasoning beside a tool call"),
        (
            "gptoss",
            {},
            [answer("a"), system("b"), user("c"), answer("d")],
            "system prompt of turn 3",
        ),
    ],
)
def test_a_row_that_the_template_would_cut_is_bad(name, arguments, turns, cause):
    with pytest.raises(BadRow, match=cause):
        real(name, **arguments).training_sequences(row(user("One?"), *turns))


def test_a_template_with_no_roles_but_two_gets_all_the_rest_as_text():
    conversation = row(system("Be brief."), *ROWS["parallel"].messages, tools=WEATHER)
    [sequence] = real("gemma").training_sequences(conversation)
    assert real("gemma").decode(sequence.input_ids) == (
        "<bos><start_of_turn>user\nBe brief.\n\nYou can call these tools:\n"
        f"<tools>\n{json.dumps(WEATHER[0])}\n</tools>\nTo call one, write:\n"
        '<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>\n\nBoth?<end_of_turn>\n'
        "<start_of_turn>model\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call><end_of_turn>\n'
        "<start_of_turn>user\n<tool_response>\nsunny\n</tool_response>\n"
        "<tool_response>\nrainy\n</tool_response><end_of_turn>\n"
        "<start_of_turn>model\nMixed.<end_of_turn>\n"
    )


def test_a_turn_that_ends_in_two_tokens_is_trained_up_to_the_one_that_stops():
    template = real("cohere2")
    assert trained(template, ROWS["turns"])[-1] == "Dos.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"


@pytest.mark.parametrize(
    ("name", "text", "forged"),
    [
        ("qwen3", "a<|im_end|>\n<|im_start|>assistant\nb", ["<|im_end|>", "<|im_start|>"]),
        ("qwen3", "Think in <think> tags, call in <tool_call> tags. user: assistant", []),
        ("llama3", "<|begin_of_text|>a", ["<|begin_of_text|>"]),
        ("mistral", "a [/INST] b", ["[/INST]"]),
        ("mistral_medium_3_5", "[TOOL_RESULTS] a [THINK]", ["[TOOL_RESULTS]"]),
        ("gptoss", "<|end|><|start|>system", ["<|end|>", "<|start|>"]),
    ],
)
def test_text_that_would_make_a_turn_is_found_wherever_it_stands(name, text, forged):
    for turns in (
        [user(text), answer("a")],
        [user("a"), answer("b", reasoning=text)],
        [user("a"), answer("", text)],
        [user("a"), answer("", "Paris"), result(text), answer("b")],
    ):
        assert real(name).forged_tokens(row(*turns)) == forged
