"""What is trained and held out when no option is set."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from orchestrator import InputError, inspect_data, plan
from orchestrator.data.preparation import prepare_data
from orchestrator.data.tokens.sampling import held_groups, held_prompts
from orchestrator.models.model import open_model
from orchestrator.runs.folder import RunFolder
from orchestrator.training.inputs import Checker
from tests.support.tiny import CHATML, WORDS, chat, make_tokenizer, write_jsonl
from trainers.batching.tokens import TokenFile

END_OF_TURN = 2


@pytest.fixture
def prepared(make_config, tmp_path):
    def prepare(rows, *overrides):
        config = make_config(f"data.train={write_jsonl(tmp_path / 'r.jsonl', rows)}", *overrides)
        return prepare_data(config, open_model(config))

    return prepare


def checked(config):
    return Checker().check(config, None, RunFolder(config.output / config.name))


def last_labels(split):
    tokens = TokenFile(split.tokens)
    sequences = map(tokens.sequence, range(len(tokens.lengths)))
    return [sequence.input_ids[sequence.labelled][-1] for sequence in sequences]


def test_no_row_is_cut_that_the_model_has_positions_for(prepared):
    train = prepared([chat("disk", " red" * 3000)]).train
    assert (train.counts.truncated, train.counts.labelled_tokens) == (0, 3001)
    assert prepared([chat("disk", " red" * 3000)], "data.max_length=2048").longest == 2048


def test_beyond_the_positions_no_answer_is_cut_in_two(prepared):
    endless = " red" * 5000
    train = prepared([chat("a", endless), chat("b", "green", "c", endless), chat("d", "e")]).train
    assert (train.counts.kept, train.counts.truncated, train.counts.dropped) == (2, 1, 1)
    assert last_labels(train) == [END_OF_TURN] * 2
    assert prepared([{"text": endless}]).train.counts.longest == 4096


def test_rows_that_the_model_has_no_positions_for_are_not_trained(make_config, tmp_path):
    rows = write_jsonl(tmp_path / "r.jsonl", [chat("a", " red" * 5000)])
    with pytest.raises(InputError, match=r"data\.max_length: .* 4,096 positions"):
        checked(make_config(f"data.train={rows}", "data.max_length=8192"))


def test_plan_is_for_the_longest_row(make_config, tmp_path):
    rows = write_jsonl(tmp_path / "r.jsonl", [chat("a", " red" * 3000)])
    config = make_config(f"data.train={rows}")
    assert plan(config)["max_length"] == inspect_data(config)["train"]["longest"] > 3000
    rows.unlink()
    assert plan(config)["max_length"] == 2048
    assert "could not be measured" in plan(config)["warnings"][0]


@pytest.mark.parametrize("blank", ["", " \n", "<think>\n\n</think>\n"])
def test_an_empty_answer_is_taken_for_a_missing_one(prepared, blank):
    rows = [chat("a", "b"), chat("c", blank)]
    with pytest.raises(InputError, match=r"r\.jsonl:2: has an empty answer.*allow_empty_answers"):
        prepared(rows)
    assert prepared(rows, "data.allow_empty_answers=true").train.counts.kept == 2


def test_a_field_that_is_ignored_is_not_read(prepared):
    rows = [chat("a", "b", Label=0), chat("c", "d", Label=1)]
    with pytest.raises(InputError, match=r"data\.ignore_fields"):
        prepared(rows)
    for key in ("data.ignore_fields", "data.train.ignore_fields"):
        assert prepared(rows, f"{key}=Label").train.counts.kept == 2


def test_a_refusal_says_where_a_source_with_its_own_columns_takes_the_advice(prepared):
    rows, own = [{"ask": "q", "chosen": "a", "rejected": "b"}], "data.train.columns.prompt=ask"
    with pytest.raises(InputError, match="`columns` of its own takes that key there"):
        prepared(rows, own, "data.columns.response=chosen")
    assert prepared(rows, own, "data.train.columns.response=chosen").train.counts.kept == 1


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("enable_thinkng=false", "Write enable_thinking"),
        ("enable_thinking='false'", "is text"),
        ("enable_thinking=false,", "is text"),
        ("enable_thinking=0", "true or false, not 0"),
    ],
)
def test_an_argument_that_the_template_would_misread_is_refused(
    make_config, tmp_path, argument, cause
):
    (file := tmp_path / "t.jinja").write_text(
        CHATML + "{% if enable_thinking is false %}{% endif %}"
    )
    template = f"model.template={file}"
    with pytest.raises(InputError, match=cause):
        checked(make_config(template, f"model.template_args.{argument}"))
    checked(make_config(template, "model.template_args={enable_thinking: false, other: 0}"))


def with_system(text, row):
    return {"messages": [{"role": "system", "content": text}, *row["messages"]]}


COPIES = {
    "other answers": lambda prompt, copy: chat(prompt, WORDS[copy]),
    "case and spacing": lambda prompt, copy: chat(prompt.title() + " " * copy, "red"),
    "other follow-ups": lambda prompt, copy: chat(prompt, "red", WORDS[copy], "green"),
    "longer and longer": lambda prompt, copy: chat(prompt, "red", *["and", "green"] * copy),
    "untrained beginnings": lambda prompt, copy: {
        "prompt": chat(prompt, *["red", "and"] * copy)["messages"],
        "response": "green",
    },
    "other system prompts": lambda prompt, copy: with_system(WORDS[copy], chat(prompt, "red")),
    "after a greeting": lambda prompt, copy: chat("Hi", "Hello", prompt, WORDS[copy]),
    "in the system prompt": lambda prompt, copy: with_system(prompt, chat("Go", WORDS[copy])),
}


@pytest.mark.parametrize("kind", COPIES)
def test_rows_that_share_a_prompt_are_held_out_together(prepared, kind):
    rows = [COPIES[kind](f"fault {prompt}", copy) for copy in range(4) for prompt in range(30)]
    data = prepared(rows, "data.validation=null", "data.validation_fraction=0.1")
    trained, held = (
        {(tokens.origin(row)[1] - 1) % 30 for row in range(tokens.rows)}
        for tokens in (TokenFile(data.train.tokens), TokenFile(data.validation.tokens))
    )
    assert (len(trained), len(held), data.validation.counts.kept) == (27, 3, 12)


def test_groups_that_share_a_prompt_stay_together_too(prepared):
    rows = [
        chat(f"fault {n // 2}", "red", customer=(n + 1) // 2 % 5 + n // 10 * 5) for n in range(40)
    ]
    data = prepared(rows, "data.validation=null", "data.group_by=customer")
    assert (data.validation.counts.kept, data.audits["validation"].exact_leaks.count) == (10, 0)


def test_one_prompt_alone_cannot_be_held_out(prepared):
    with pytest.raises(InputError, match=r"the same prompt.*Give data\.validation"):
        prepared([chat("a joke", word) for word in WORDS], "data.validation=null")


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=2), st.integers(0, 9))
def test_neither_a_group_nor_a_prompt_is_ever_on_both_sides(rows, seed):
    groups, prompts = np.array(rows).T
    held = held_prompts(groups, prompts, np.ones(len(rows), dtype=int), 1 + len(rows) // 4, seed)
    assert held.any()
    for values in (groups, prompts):
        assert not set(values[held]) & set(values[~held])


def test_rows_that_share_nothing_are_held_out_one_by_one():
    rows = np.arange(50)
    held = held_prompts(rows, rows[::-1], np.ones(50, dtype=int), 5, 1)
    assert held.sum() == 5 and (held == held_groups(rows, 5, 1)).all()


def test_a_cache_with_zeroed_bytes_is_made_again(prepared):
    rows = [chat("disk", " red" * 300)]
    file = prepared(rows).train.tokens
    whole = file.read_bytes()
    file.write_bytes(whole[:1000] + bytes(100) + whole[1100:])
    assert file.read_bytes() != whole
    assert prepared(rows).train.tokens.read_bytes() == whole


@pytest.fixture
def base_model(tiny_model, tmp_path):
    """It stops at <pad>, and has no template."""
    folder = shutil.copytree(tiny_model(eos_token_id=0), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    tokenizer = make_tokenizer(None)
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(folder)
    (template := tmp_path / "chatml.jinja").write_text(CHATML)
    return f"model.path={folder}", f"model.template={template}"


def test_an_end_of_turn_that_the_base_does_not_stop_at_is_refused(base_model, make_config):
    with pytest.raises(InputError, match=r"none of the model's own stop.*modules_to_save"):
        checked(make_config(*base_model))
    for remedy in (
        "lora.modules_to_save=[embed_tokens, lm_head]",
        "lora=null",
        "model.check_end_of_turn=false",
    ):
        assert last_labels(checked(make_config(*base_model, remedy)).data.train)[0] == END_OF_TURN


@pytest.mark.parametrize(
    ("kind", "head", "share_of_neighbour"),
    [("llama", "lm_head", 0), ("qwen3", "model.embed_tokens", 1)],
)
def test_so_is_one_that_the_weights_show_was_never_trained(
    kind, head, share_of_neighbour, tmp_path, tiny_model, make_config
):
    folder = shutil.copytree(tiny_model(kind), tmp_path / "base")
    weights = load_file(tiny_model(kind) / "model.safetensors")
    table = weights[f"{head}.weight"] = weights[f"{head}.weight"].clone()
    table[END_OF_TURN] = table[1] * share_of_neighbour + 1e-4
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"<\|im_end\|> was never trained"):
        checked(make_config(f"model.path={folder}"))
