"""What a row says should not be trained gets no loss, down to the token."""

import json
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.conversation import BadRow
from tests.support.templates import answer, read, real, result, row, tokenizer_for, user

Q, A, R, B = user("q"), answer("a"), user("r"), answer("b")
CALL = {"role": "tool_call", "content": '{"name": "weather", "arguments": {"city": "Oslo"}}'}


def labels(template, conversation):
    """Each run of labelled tokens, as text."""
    return [
        template.decode([token for token, _ in run])
        for one in template.training_sequences(conversation)
        for flag, run in groupby(
            zip(one.input_ids, one.labelled, strict=True), lambda pair: pair[1]
        )
        if flag
    ]


def part(text, **flags):
    return {"type": "text", "text": text, **flags}


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": "0.0"},
        {"loss": False, "loss_scale": 2.0},
        {"loss": True, "loss_scale": 0},
        {"training": "False", "weight": None, "train": ""},
        {"trainable": False},
        {"step_loss_mask": 0},
        {"masked": True, "eot": True},
        {"mask": "true"},
        {"label": False},
        {"content": [part("a", weight=0)]},
        {"content": {"type": "text", "content": "a", "train": False}},
        {"train_detail": [{"begin_offset": 0, "end_offset": 0, "train": False}]},
    ],
)
def test_a_flag_in_any_spelling_keeps_a_turn_out_of_the_loss(flag):
    assert read([Q | {"weight": 0}, A | flag, R, B]).untrained == {1}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [Q, A, R, B], "loss_mask": [0, 0, 0, 1]},
        {"messages": [Q, A, R, B], "weights": "[0.0, 1.0]"},
        {"messages": [Q, A, R, B], "train": "[False  True]"},
        {"messages": [Q, A, R, B], "mask": [True, True, None, False]},
        {"messages": [Q, A | {"loss": False}, R, B], "mask": "User"},
        {"items": [Q, A | {"weight": 0.0}, R, B | {"weight": 1.0}]},
        {"conversation": [{"input": "q", "output": "a", "output_with_loss": 0}, {"input": "r", "output": "b"}]},
    ],
)  # fmt: skip
def test_flags_beside_the_turns_are_honoured_and_count_as_used(record):
    conversation = read(record)
    assert (conversation.messages, conversation.untrained) == ([Q, A, R, B], {1})
    assert set(conversation.parts.values()) == set(record)


def detail(begin, end, train):
    return {"begin_offset": begin, "end_offset": end, "train": train}


@pytest.mark.parametrize(
    "turn",
    [
        {"content": [part("Oops. ", train=False), part("Right", train=True)]},
        {"content": [part("Oops. ", loss_weight=0.0, train=None), part("Right")]},
        {"content": ["Oops. ", "Right"], "loss": [False, True]},
        {"content": json.dumps([part("Oops. ", weight=0), part("Right")])},
        {"content": json.dumps([{"text": "Oops. ", "train": False}, {"text": "Right"}])},
        {"content": "Oops. Right", "train_detail": [detail(0, 5, False), detail(6, 10, True)]},
        {"content": "Oops. Right", "training_detail": json.dumps([detail(6, 99, True)])},
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3", "gptoss", "mistral"])
def test_only_the_parts_that_are_trained_get_labels(name, turn):
    template, flagged = real(name), row(Q, A | turn)
    [text] = labels(template, flagged)
    assert text.strip() == "Right" + template.turns.ending.trained
    [ours], [plain] = map(template.training_sequences, (flagged, row(Q, answer("Oops. Right"))))
    assert ours.input_ids.tolist() == plain.input_ids.tolist()


OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THOUGHT = {"type": "reasoning", "text": "a"}


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([answer([THOUGHT | {"train": False}, part("a")])], ["a<|im_end|>"]),
        ([answer([THOUGHT, part("a", train=False)])], ["<think>\na\n</think>\n\n", "<|im_end|>"]),
        ([answer([part("<think>a</think>", train=False), part("a")])], ["a<|im_end|>"]),
        ([answer([part("<think>\n\n</think>\n\n", loss=False), part("a")])], ["a<|im_end|>"]),
        ([answer("Hm.", loss=False), CALL], [f"\n{OSLO}<|im_end|>"]),
        ([answer("Hm.", reasoning="a"), CALL | {"loss": False}], ["<think>\na\n</think>\n\nHm.", "<|im_end|>"]),
        ([answer("Oops. ", loss=False), answer("Right")], ["Right<|im_end|>"]),
        ([answer("<think>\nhm\n</think>\n\n", weight=0), A], ["a<|im_end|>"]),
        ([CALL | {"loss": False}, CALL], [f"\n{OSLO}<|im_end|>"]),
    ],
)  # fmt: skip
def test_reasoning_text_and_each_call_keep_their_own_flags(turns, expected):
    assert labels(real("qwen3"), row(Q, *turns)) == expected


@given(
    st.sampled_from(["qwen3", "llama3", "mistral", "deepseek_r1_distill", "gemma"]),
    st.lists(st.tuples(st.text("aé \n", max_size=3), st.booleans()), min_size=1, max_size=4),
)
def test_no_letter_of_an_untrained_part_is_labelled_and_all_the_others_are(name, drawn):
    drawn.append(("", True))
    parts = [part(f"{'7' if train else '9'}{text}", train=train) for text, train in drawn]
    text = "".join(labels(real(name), row(Q, A, R, answer(parts)))[1:])
    assert (text.count("7"), text.count("9")) == (sum(train for _, train in drawn), 0)


@pytest.mark.parametrize("opening", ["", "<s>"])
def test_only_the_labelled_segments_of_a_plain_text_are_trained(opening):
    pieces = [(opening + "Hi\n", False), ("there", True), (" you", False), ("!</s>", True)]
    record = {"segments": [{"label": label, "text": text} for text, label in pieces]}
    assert labels(ChatTemplate(tokenizer_for(""), {}, []), read(record)) == ["there", "!</s>"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ([Q | {"train": True}, A], 'turn 1: "train" asks to train a turn that is not the assistant'),
        ([user([part("q", weight=1)]), A], "not the assistant"),
        ({"messages": [Q, A], "loss_mask": [1, 1]}, "not the assistant"),
        ({"messages": [Q, A], "mask": "Assistant"}, "not the assistant"),
        ([Q, answer([part("a", weight=0.3)])], "0 or 1, not 0.3"),
        ({"messages": [Q, A], "weight": 0.3}, "0 or 1, not 0.3"),
        ({"prompt": "q", "response": "a", "weight": "0"}, "nothing to learn"),
        ({"text": "t", "train": False}, "nothing to learn"),
        ([Q, A | {"mask": 1}], "trains in some tools and hides in others"),
        ({"messages": [Q, A], "loss_mask": [0, 0, 1]}, "3 flags for 2 turns"),
        ({"messages": [Q, A], "train_turns": [1]}, '"train_turns" may say what is trained'),
        ([Q, A | {"train_detail": [detail(4, 9, True)]}], "offsets 4 to 9, in 1 characters"),
        ([Q, A | {"use_in_loss": 0}], 'unknown key "use_in_loss"'),
        ([Q, answer([part("a", approved=False)])], 'unknown key "approved"'),
        ([Q, A | {"status": "rejected"}], 'unknown key "status"'),
        ([Q, A | {"finish_reason": "length"}], "cut short"),
        ([Q, A | {"finishReason": "MAX_TOKENS"}], "cut short"),
        ({"prompt": "q", "response": "a", "finish_reason": "length"}, "cut short"),
        ({"prompt": "q", "response": {"choices": [{"message": A, "finish_reason": "length"}]}}, "cut short"),
    ],
)  # fmt: skip
def test_a_flag_that_cannot_be_honoured_makes_a_bad_row(record, cause):
    with pytest.raises(BadRow, match=cause):
        read(record)


def is_refused_until_ignored(record, name, **layout):
    with pytest.raises(BadRow, match=rf'"{name}".*data\.ignore_fields'):
        read(record, **layout)
    conversation = read(record, ignored=(name,), **layout)
    return conversation.messages == [Q, A, R, B] and not conversation.untrained


@pytest.mark.parametrize(
    "key",
    [{"label": -1}, {"label": -100}, {"rejected": 1}, {"correct": 0}, {"kto_tag": 0},
     {"thumbs": "down"}, {"no_grad": 1}, {"lossmask": 0}, {"verified": True}, {"loss": 0.7},
     {"metadata": {"train": False}}, {"feedback": '{"rating": "thumbsDown"}'}],
)  # fmt: skip
def test_a_key_that_may_condemn_a_turn_or_a_part_is_refused_until_it_is_ignored(key):
    [name] = key
    assert is_refused_until_ignored([Q, A | key, R, B], name)
    assert is_refused_until_ignored([Q, answer([part("a", **key)]), R, B], name)


@pytest.mark.parametrize(
    "key",
    [{"skip": True}, {"use_for_training": "no"}, {"do_not_include": 1}, {"train": "no"},
     {"is_train": 0}, {"weight": 0}, {"label": 0}, {"labels": False}, {"approved": False},
     {"rating": -1}, {"feedback": "negative"}, {"rating": "thumbs-down"}, {"status": "rejected"},
     {"metadata": {"label": False}}, {"mask_history": True}, {"label": [0, 1]}, {"skip_turns": [1]}],
)  # fmt: skip
def test_so_is_one_that_may_condemn_a_row(key):
    assert is_refused_until_ignored({"messages": [Q, A, R, B], **key}, *key)


@pytest.mark.parametrize(
    "key",
    [{"skip": False}, {"keep": True}, {"skip_prompt_formatting": True}, {"in_gsm8k_train": False},
     {"training_stage": 0}, {"correct": 0}, {"label": "negative"}, {"metadata": {"label": 0}},
     {"finish_reason": "stop"}, {"include_ids": [1, 2]}, {"labels": [3, 0]}],
)  # fmt: skip
def test_the_usual_columns_of_public_sets_stop_nothing(key):
    conversation = read({"messages": [Q, A, R, B], **key})
    assert (conversation.messages, conversation.untrained) == ([Q, A, R, B], set())


@pytest.mark.parametrize(
    "key",
    [{"is_correct": True}, {"rejected": False}, {"is_user": False}, {"speaker": "Ann"},
     {"index": 0}, {"meta": {"cached": True}}],
)  # fmt: skip
def test_nor_do_the_usual_keys_of_their_turns(key):
    assert read([Q, A | key]).unused == set(key)


def test_the_metadata_of_a_log_is_counted_and_stops_nothing():
    call = answer("", "Oslo", refusal=None, annotations=[], finish_reason="tool_calls")
    call["tool_calls"][0] |= {"index": 0, "id": "c"}
    turns = [
        user([part("q", cache_control={"type": "ephemeral"})]) | {"timestamp": 1},
        call,
        result("cold") | {"tool_call_id": "c", "name": "weather"},
        A | {"toxic": False},
    ]
    assert read(turns).unused == {"cache_control", "timestamp", "finish_reason", "index", "toxic"}


@pytest.mark.parametrize(
    "mark",
    [{"label": "FALSE"}, {"label": 0}, {"label": -1}, {"kto_tag": False},
     {"rating": "bad"}, {"rejected": True}, {"chosen": False}],
)  # fmt: skip
@pytest.mark.parametrize("layout", [{}, {"format": "prompt_completion"}])
def test_an_answer_that_its_row_calls_bad_is_never_trained(mark, layout):
    with pytest.raises(BadRow, match=f'"{next(iter(mark))}" is .* marks a bad answer'):
        read({"prompt": "q", "completion": "a", **mark}, **layout)


def test_a_good_label_and_a_class_are_trained():
    assert read({"messages": [Q, A], "kto_tag": True}).messages == [Q, A]
    for response, text in (("label", "false"), ("label_text", "no")):
        record = {"question": "q", "label": False, "label_text": "no"}
        assert read(record, columns={"response": response}).answer == answer(text)
    assert read({"question": "q", "label": 0}, for_test=True).messages == [Q]


@pytest.mark.parametrize("turn", [{"weight": 0}, {"content": [part("x", train=False), part("a")]}])
def test_an_answer_that_is_not_fit_to_train_is_no_reference(turn):
    assert read([Q, A | turn], for_test=True).messages == [Q]
