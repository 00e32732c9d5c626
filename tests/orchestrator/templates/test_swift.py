"""ms-swift's template names; and each difference from its tokens that docs/templates.md lists."""

import json
import re
from itertools import groupby

import pytest

from orchestrator.errors import InputError
from orchestrator.models.model import open_model
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.swift import swift_encoder, swift_template
from tests.support.templates import (
    DEEPSEEK,
    WEATHER,
    answer,
    real,
    real_text,
    result,
    row,
    spans,
    system,
    tokenizer_for,
    user,
)

pytest.importorskip("swift", reason="ms-swift is not installed")

ONE = [system("Brief."), user("One?"), answer("Uno.")]
TWO = [*ONE, user("Two?"), answer("Dos.")]
THINKING = [
    system("Brief."),
    user("One?"),
    answer("<think>\nFirst.\n</think>\n\nUno."),
    user("Two?"),
    answer("<think>\nNext.\n</think>\n\nDos."),
]
TOOLS = [system("Brief."), user("Paris?"), answer("", "Paris"), result("sunny"), answer("Warm.")]
OFF = {"enable_thinking": False}


def theirs(name, tokenizer, turns, **options):
    """As `swift sft` encodes, which spares hybrid models the loss on an empty think block."""
    encoder = swift_encoder(name, tokenizer, loss_scale="default+ignore_empty_think", **options)
    encoder.set_mode("train")
    messages = [
        {"role": "tool_call", "content": json.dumps(turn["tool_calls"][0]["function"])}
        if "tool_calls" in turn
        else dict(turn)
        for turn in turns
    ]
    encoded = encoder.encode({"messages": messages, "tools": WEATHER if turns is TOOLS else None})
    return encoded["input_ids"], [label != -100 for label in encoded["labels"]]


def ours(template, turns):
    """The last sequence, which holds the whole row."""
    conversation = row(*turns, tools=WEATHER if turns is TOOLS else None)
    sequence = template.training_sequences(conversation)[-1]
    return sequence.input_ids.tolist(), sequence.labelled.tolist()


def marked(template, tokens, labels):
    runs = groupby(zip(tokens, labels, strict=True), lambda pair: pair[1])
    texts = [(label, template.decode([token for token, _ in run])) for label, run in runs]
    return "".join(f"«{text}»" if label else text for label, text in texts)


@pytest.mark.parametrize("turns", [ONE[1:], TWO, THINKING])
@pytest.mark.parametrize(
    ("name", "swift"), [("llama3", "llama3"), ("deepseekv3_v3", "deepseek_v2_5")]
)
def test_tokens_and_labels_are_the_same_as_ms_swifts(name, swift, turns):
    assert ours(real(name), turns) == theirs(swift, real(name).tokenizer, turns)


# Each turns ms-swift's text into ours. Labelled text stands in «».
NEWLINE_UNLABELLED = (r"<\|im_end\|>\n»", "<|im_end|>»\n")
HISTORY_UNTHINKING = (
    r"(?s)(<think>\n\n</think>\n\n)?«(<think>.*?</think>\n\n)?([^«»]*)»(?=.*«)",
    r"\3",
)
THINK_IN_PROMPT = ("«<think>\n", "<think>\n«")
LAST_NEWLINE = (r"»\Z", "»\n")
FIXED_DATE = (r"Today Date: .*", "Today Date: 26 Jul 2024")
AFTER_INSTRUCTIONS = (r"Brief\.", "Brief.\n\n")
DIFFERENCES = [
    ("qwen3", OFF, "qwen3", ONE, [NEWLINE_UNLABELLED]),
    ("qwen3", OFF, "qwen3", TWO, [NEWLINE_UNLABELLED, HISTORY_UNTHINKING]),
    ("qwen3", OFF, "qwen3", TOOLS, [NEWLINE_UNLABELLED, HISTORY_UNTHINKING]),
    ("qwen3", {}, "qwen3", THINKING, [NEWLINE_UNLABELLED, HISTORY_UNTHINKING]),
    ("qwen3_5_think", OFF, "qwen3_5", TWO, [NEWLINE_UNLABELLED, HISTORY_UNTHINKING]),
    ("qwen3_5_think", OFF, "qwen3_5", TOOLS, [NEWLINE_UNLABELLED]),
    ("qwen3_5_think", {}, "qwen3_5", THINKING, [NEWLINE_UNLABELLED, HISTORY_UNTHINKING, THINK_IN_PROMPT]),
    ("llama3_1", {}, "llama3_2", THINKING, [FIXED_DATE]),
    ("llama3_1", {}, "llama3_2", TOOLS, [
        FIXED_DATE,
        (" Do not use", "Do not use"),
        ("Cutting", "Environment: ipython\nCutting"),
        (r"tool(<\|end_header_id\|>\n\n)sunny", r'ipython\1"sunny"'),
    ]),
    ("deepseek_r1_distill", {}, "deepseek_r1", ONE, [("«", "<think>\n«\n</think>\n\n")]),
    ("deepseek_r1_distill", {}, "deepseek_r1", THINKING, [
        HISTORY_UNTHINKING, ("Uno", "\n\nUno"), THINK_IN_PROMPT,
    ]),
    ("gemma3", {}, "gemma3_text", THINKING, [LAST_NEWLINE]),
    ("gemma", {}, "gemma", TWO, [LAST_NEWLINE, (r"(?s)system\nBrief.*?user\n", "user\nBrief.\n\n")]),
    ("mistral", {}, "llama", TWO, [
        (r"<s>\[INST\] <<SYS>>\nBrief.\n<</SYS>>", "<s> [INST] Brief."),
        ("»<s>", "»"),
    ]),
    ("gptoss", {}, "gpt_oss", ONE[1:], []),
    ("gptoss", {}, "gpt_oss", TWO, [AFTER_INSTRUCTIONS, HISTORY_UNTHINKING]),
    ("gptoss", {}, "gpt_oss", THINKING, [
        AFTER_INSTRUCTIONS,
        (r"«(<\|channel\|>final<\|message\|>)<think>\nFirst.\n</think>\n\nUno.»", r"\1Uno."),
        (r"(<\|channel\|>final<\|message\|>)<think>\nNext.\n</think>\n\n",
         r"<|channel|>analysis<|message|>Next.<|end|><|start|>assistant\1"),
    ]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "arguments", "swift", "turns", "changes"), DIFFERENCES)
def test_the_listed_differences_from_ms_swift_are_all_there_are(
    name, arguments, swift, turns, changes
):
    template = real(name, **arguments)
    text = marked(template, *theirs(swift, template.tokenizer, turns))
    for pattern, replacement in changes:
        text, count = re.subn(pattern, replacement, text)
        assert count, pattern
    assert marked(template, *ours(template, turns)) == text


MARKERS = (
    "<|im_start|> <|im_end|> <think> </think> <|start_header_id|> <|end_header_id|> <start_of_turn>"
)


@pytest.mark.parametrize(
    ("name", "family", "ending"),
    [
        ("chatml", "qwen", "<|im_end|>"),
        ("qwen2_5", "qwen", "<|im_end|>"),
        ("qwen3", "qwen", "<|im_end|>"),
        ("llama3", "llama", "<|eot_id|>"),
        ("deepseek_r1", "deepseek", DEEPSEEK[1]),
        ("default", "llama", "<|eot_id|>"),
    ],
)
def test_a_named_template_builds_the_prompts_that_ms_swift_infers_with(name, family, ending):
    tokenizer = tokenizer_for(MARKERS, family)
    tokenizer.chat_template = swift_template(name, tokenizer)
    options = OFF if name == "qwen3" else {}
    template, encoder = ChatTemplate(tokenizer, options, []), swift_encoder(name, tokenizer)
    turns = THINKING if name == "deepseek_r1" else TWO
    pairs = spans(template.training_sequences(row(*turns)))
    assert [before for before, _ in pairs] == [
        encoder.encode({"messages": [dict(turn) for turn in turns[:end]]})["input_ids"]
        for end in (2, 4)
    ]
    assert template.decode(pairs[-1][1]).endswith(f"Dos.{ending}")
    assert len(spans(template.training_sequences(row(*TOOLS, tools=WEATHER)))) == 2


@pytest.mark.parametrize(("name", "own"), [("qwen3", "qwen3"), ("qwen3_5", "qwen3_5_think")])
def test_a_hybrid_template_trains_rows_with_and_without_reasoning_as_the_models_own_does(name, own):
    tokenizer = tokenizer_for(real_text(own), own)
    tokenizer.chat_template = swift_template(name, tokenizer)
    named = ChatTemplate(tokenizer, {}, [])
    in_a_field = [user("One?"), answer("Uno.", reasoning="First.")]
    for turns, thought in ((ONE, ""), (THINKING, "Next."), (in_a_field, "First.")):
        pairs = spans(named.training_sequences(row(*turns)))
        assert pairs == spans(real(own).training_sequences(row(*turns)))
        assert f"{thought}\n</think>\n\n" in named.decode(pairs[-1][1])


def test_model_template_takes_a_name_and_refuses_what_it_cannot_write(make_config):
    def load(name):
        return open_model(make_config(f"model.template={name}")).template

    assert "You are Qwen" in load("qwen2_5").text
    with pytest.raises(
        InputError, match=r"neither a file nor an ms-swift template. Did you mean .*chatml"
    ):
        load("chatlm")
    with pytest.raises(InputError, match="gpt_oss cannot be written as Jinja"):
        load("gpt_oss")
