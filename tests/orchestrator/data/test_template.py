from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.conversations import conversation_of
from orchestrator.data.template import ChatTemplate
from tests.support.tiny import CHATML, chat, make_tokenizer

# As Qwen3's: only the last answer keeps a think block, and thinking can be turned off.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>\n\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
# As DeepSeek-R1's: the prompt opens a think block, and finished answers lose theirs.
OPENS_THINKING = CHATML.replace("assistant\n{%", "assistant\n<think>\n{%").replace(
    "m.content", "m.content.split('</think>')[-1]"
)
NO_SPECIAL_TOKENS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TEMPLATES = {
    text: ChatTemplate(make_tokenizer(text), {"enable_thinking": False}, [])
    for text in (CHATML, THINKING, OPENS_THINKING, NO_SPECIAL_TOKENS)
}


def masked(text, *contents):
    template = TEMPLATES[text]
    shown = []
    for sequence in template.training_sequences(conversation_of(chat(*contents), for_test=False)):
        flags = [False, *sequence.labelled.tolist(), False]
        pieces = [template.decode([token]) for token in sequence.input_ids.tolist()] + [""]
        marks = ["[" if b > a else "]" if a > b else "" for a, b in pairwise(flags)]
        shown.append("".join(mark + piece for mark, piece in zip(marks, pieces, strict=True)))
    return [line.replace("<|im_start|>", "<").replace("<|im_end|>", ">") for line in shown]


def test_every_answer_and_its_end_token_are_labelled_and_nothing_else():
    assert masked(CHATML, "q", "a", "r", "b", "bye") == [
        "<user\nq>\n<assistant\n[a>]\n<user\nr>\n<assistant\n[b>]\n<user\nbye>\n"
    ]


def test_a_template_that_rewrites_history_is_trained_turn_by_turn():
    assert masked(THINKING, "q", "a", "r", "b") == [
        "<user\nq>\n<assistant\n<think>\n\n</think>\n\n[a>]",
        "<user\nq>\n<assistant\na>\n<user\nr>\n<assistant\n<think>\n\n</think>\n\n[b>]",
    ]


def test_thinking_that_the_template_would_drop_is_trained():
    assert masked(OPENS_THINKING, "q", "<think>\nhm</think>a") == [
        "<user\nq>\n<assistant\n<think>\n[hm</think>a>]"
    ]


def test_eos_ends_the_answer_where_the_template_has_no_end_token():
    assert masked(NO_SPECIAL_TOKENS, "q", "a") == ["user: q\nassistant:[ a>]"]


@given(
    st.sampled_from(list(TEMPLATES)),
    st.lists(st.text("ab \ndisk", max_size=8), min_size=2, max_size=7),
)
def test_the_tokens_before_each_answer_are_the_prompt_of_inference(text, contents):
    template, row = TEMPLATES[text], chat(*contents)
    prompts = [
        sequence.input_ids[:position].tolist()
        for sequence in template.training_sequences(conversation_of(row, for_test=False))
        for position in range(1, len(sequence))
        if sequence.labelled[position] and not sequence.labelled[position - 1]
    ]
    assert prompts == [
        template.tokenizer.apply_chat_template(
            row["messages"][:turn], add_generation_prompt=True, enable_thinking=False
        )["input_ids"]
        for turn in range(1, len(contents), 2)
    ]


@pytest.mark.parametrize("contents", [("q",), ("q", "a")])
def test_a_test_prompt_gets_the_template_arguments_and_never_the_answer(contents):
    template = TEMPLATES[THINKING]
    prompt = template.test_sequence(conversation_of(chat(*contents), for_test=True)).prompt()
    assert template.decode(prompt).endswith(
        "q<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
