import json
import pickle
import shutil
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from orchestrator.data.schemas.conversations import conversation_of
from orchestrator.errors import InputError
from orchestrator.models.model import open_model
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.checks import template_warnings
from orchestrator.templates.conversation import BadRow
from orchestrator.templates.incremental import IncrementalEncoder
from tests.support.templates import (
    WEATHER,
    answer,
    read,
    result,
    row,
    spans,
    system,
    tokenizer_for,
    trained,
    user,
)
from tests.support.tiny import CHATML, chat, make_tokenizer, write_jsonl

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
    template, record = TEMPLATES[text], chat(*contents)
    prompts = [
        sequence.input_ids[:position].tolist()
        for sequence in template.training_sequences(conversation_of(record, for_test=False))
        for position in range(1, len(sequence))
        if sequence.labelled[position] and not sequence.labelled[position - 1]
    ]
    assert prompts == [
        template.tokenizer.apply_chat_template(
            record["messages"][:turn], add_generation_prompt=True, enable_thinking=False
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


TWO_ANSWERS = row(user("q"), answer("a"), user("r"), answer("b"))
WITH_TOOLS = row(
    system("s"),
    user("q"),
    answer("", "Paris", "Rome", reasoning="hm"),
    result("sunny"),
    result("rainy"),
    answer("a"),
    tools=WEATHER,
)


@pytest.mark.parametrize("text", [CHATML, THINKING])
def test_an_untrained_answer_is_seen_and_gets_no_loss(text):
    template, last_only = TEMPLATES[text], replace(TWO_ANSWERS, untrained=frozenset({1}))
    both = spans(template.training_sequences(TWO_ANSWERS))
    assert spans(template.training_sequences(last_only)) == both[1:]
    assert trained(template, replace(TWO_ANSWERS, untrained=frozenset({3}))) == ["a<|im_end|>"]


def test_eos_is_trained_where_it_is_also_the_padding_and_bos_comes_once():
    tokenizer = tokenizer_for(
        "{{ bos_token }}" + CHATML.replace("<|im_end|>", "<|eot_id|>"), "llama"
    )
    assert tokenizer.pad_token == tokenizer.eos_token
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id
    [(before, own), _] = spans(ChatTemplate(tokenizer, {}, []).training_sequences(TWO_ANSWERS))
    assert own[-1] == tokenizer.eos_token_id
    assert before.count(tokenizer.bos_token_id) == 1


def test_an_answer_that_merges_with_its_prompt_gains_no_space_under_sentencepiece():
    text = CHATML.replace("assistant\n{%", "assistant\nwar{%").replace(
        "m.content", "'war' ~ m.content"
    )
    template = ChatTemplate(tokenizer_for(text, "sentencepiece"), {}, [])
    [(before, own)] = spans(template.training_sequences(row(user("q"), answer("m"))))
    whole = template.tokenizer.encode(template.decode(before + own), add_special_tokens=False)
    assert whole[: len(before)] != before
    assert template.decode(before + own).endswith("assistant\nwarm<|im_end|>")


ENCODERS = [IncrementalEncoder(tokenizer_for(CHATML, name)) for name in ("llama", "sentencepiece")]
PIECES = st.lists(st.sampled_from(["<|im_start|>", "<|im_", "end|>", " ", "\n", "war", "m"])).map(
    "".join
)


@given(st.sampled_from(ENCODERS), PIECES, PIECES, PIECES)
def test_reusing_tokens_gives_what_tokenizing_afresh_gives(encoder, start, one, other):
    known = encoder.opening(start + one)
    assert encoder.opening(start + other).tokens == encoder.encode(start + other)
    assert encoder.encoded(start + one + other, known).tokens == encoder.encode(start + one + other)


def test_truncation_that_was_saved_with_a_tokenizer_cuts_nothing():
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    assert trained(ChatTemplate(tokenizer, {}, []), WITH_TOOLS) == trained(
        TEMPLATES[CHATML], WITH_TOOLS
    )


def test_a_system_prompt_that_moves_to_the_last_question_is_in_every_prompt():
    moving = (
        "{% for m in messages if m.role != 'system' %}"
        "{% if m.role == 'assistant' %}{{ m.content }}<|im_end|>{% else %}["
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
        "{% endif %}{% endfor %}"
    )
    template = ChatTemplate(make_tokenizer(moving), {}, [])
    pairs = spans(template.training_sequences(row(system("s"), *TWO_ANSWERS.messages)))
    assert [tuple(map(template.decode, pair)) for pair in pairs] == [
        ("[sq]", "a<|im_end|>"),
        ("[q]a<|im_end|>[sr]", "b<|im_end|>"),
    ]


def test_calls_get_the_ids_that_a_template_demands():
    demanding = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls or [] %}"
        "{% if call.id | length != 9 %}{{ raise_exception('no id') }}{% endif %}"
        "{{ call.function | tojson }}#{{ call.id }}{% endfor %}"
        "{% if m.role == 'tool' %}#{{ m.tool_call_id }}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    template = ChatTemplate(make_tokenizer(demanding), {}, [])
    text = template.decode(template.training_sequences(WITH_TOOLS)[-1].input_ids)
    first, second, *results = [part[:9] for part in text.split("#")[1:]]
    assert first != second
    assert results == [first, second]


def test_a_pickled_template_gives_the_same_tokens():
    copy = pickle.loads(pickle.dumps(TEMPLATES[CHATML]))
    assert copy.fingerprint == TEMPLATES[CHATML].fingerprint
    assert trained(copy, WITH_TOOLS) == trained(TEMPLATES[CHATML], WITH_TOOLS)


def test_the_fallbacks_are_saved_only_when_a_row_needed_them():
    template = ChatTemplate(make_tokenizer(), {}, [])
    remarks = template.remarks(WITH_TOOLS)
    assert len(remarks) == 3
    template.settle(template.remarks(TWO_ANSWERS))
    assert template.text == CHATML
    template.settle(remarks)
    assert "<tool_call>" in template.text
    reloaded = ChatTemplate(make_tokenizer(template.text), {}, [])
    assert (reloaded.text, reloaded.fingerprint) == (template.text, template.fingerprint)


@pytest.mark.parametrize("text", ["a b", "<s>a b", "a b</s>"])
def test_plain_text_is_framed_once_and_all_of_it_is_trained(text):
    tokenizer = tokenizer_for("", "")
    [sequence] = ChatTemplate(tokenizer, {}, []).training_sequences(read({"text": text}))
    assert tokenizer.decode(sequence.input_ids) == "<s>a b</s>"
    assert tokenizer.decode(sequence.input_ids[sequence.labelled]) == "a b</s>"


@pytest.fixture
def base(tmp_path, tiny_model):
    """A model with no template, whose EOS is <pad>."""
    folder = shutil.copytree(tiny_model(), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    tokenizer = make_tokenizer(None)
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    (tmp_path / "chatml.jinja").write_text(CHATML)
    return folder


def test_a_model_with_no_template_takes_text_and_gives_a_hint_for_conversations(base, make_config):
    config = make_config(f"model.path={base}")
    model = open_model(config)
    [sequence] = model.template.training_sequences(read({"text": "disk"}))
    assert model.template.decode(sequence.input_ids) == "disk<pad>"
    assert template_warnings(model.template) == []
    with pytest.raises(InputError, match=r"no chat template.*model\.template.*`chatml`"):
        model.template.training_sequences(TWO_ANSWERS)


def test_the_template_saved_with_the_adapter_builds_the_prompts_that_were_trained(
    base, tmp_path, make_config, train_on_gloo
):
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"messages": WITH_TOOLS.messages, "tools": WEATHER}] * 2
    )
    config = make_config(
        f"model.path={base}",
        f"model.template={tmp_path / 'chatml.jinja'}",
        f"data.train={rows}",
        f"data.validation={rows}",
        "train.steps=1",
        "train.warmup=0",
        "model.check_end_of_turn=false",
    )
    train_on_gloo(config)
    saved = AutoTokenizer.from_pretrained(config.output / config.name / "adapter")
    pairs = spans(open_model(config).template.training_sequences(WITH_TOOLS))
    assert [before for before, _ in pairs] == [
        saved.apply_chat_template(WITH_TOOLS.messages[:end], WEATHER, add_generation_prompt=True)[
            "input_ids"
        ]
        for end in (2, 5)
    ]
    assert all(word in saved.decode(pairs[1][0]) for word in ("The sky now", "Rome", "hm", "rainy"))


def test_named_templates_are_chosen_as_transformers_chooses(base, make_config):
    named = {"default": CHATML + "\n", "tool_use": "\n{{ tools | tojson }}" + CHATML}
    tokenizer = make_tokenizer(named)
    tokenizer.save_pretrained(base)
    template = open_model(make_config(f"model.path={base}")).template
    for tools in (None, WEATHER):
        [sequence] = template.training_sequences(replace(TWO_ANSWERS, tools=tools))
        expected = tokenizer.apply_chat_template(TWO_ANSWERS.messages, tools)["input_ids"]
        assert sequence.input_ids.tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("User: {prompt}", "never uses `messages`"),
        (json.dumps({"chat_template": CHATML}), "is JSON"),
        ("\n{% for m in messages %}", "fails on its line 2"),
        ("{{ messages[0].content }}", "leaves out the assistant's answer"),
    ],
)
def test_a_file_that_is_no_chat_template_is_refused(text, message, tmp_path, make_config):
    (path := tmp_path / "wrong.jinja").write_text(text)
    with pytest.raises(InputError, match=rf"wrong\.jinja.*{message}"):
        _ = open_model(make_config(f"model.template={path}")).template


def test_arguments_that_are_no_object_make_a_bad_row():
    call = {"type": "function", "function": {"name": "weather", "arguments": "{city: Paris"}}
    turns = [user("q"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    with pytest.raises(BadRow, match="turn 2 are no JSON object"):
        TEMPLATES[CHATML].training_sequences(replace(TWO_ANSWERS, messages=turns))


@pytest.mark.parametrize(
    ("text", "warning"),
    [(NO_SPECIAL_TOKENS, "<|im_end|> is added to each"), ("<pad><pad>" + CHATML, "<pad> twice")],
)
def test_a_template_with_no_ending_or_two_beginnings_is_warned_of(text, warning, base, make_config):
    tokenizer = make_tokenizer(text)
    tokenizer.bos_token = "<pad>"
    tokenizer.save_pretrained(base)
    model = open_model(make_config(f"model.path={base}"))
    assert warning in " ".join(template_warnings(model.template))
