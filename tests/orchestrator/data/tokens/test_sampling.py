"""Which rows are held out, and which are repeated."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError, inspect_data
from orchestrator.data.tokens import chunks
from orchestrator.data.tokens.sampling import held_groups, held_prompts
from tests.support.templates import numbered
from tests.support.tiny import WORDS, chat, write_jsonl
from trainers.batching.tokens import TokenFile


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


def test_weights_repeat_rows_but_never_a_held_out_one(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 7)
    paths = [
        write_jsonl(tmp_path / f"{n}.jsonl", numbered(n, size))
        for n, size in (("big", 40), ("small", 10))
    ]
    sources = [{"path": path, "weight": weight} for path, weight in zip(paths, (2, 3), strict=True)]
    data, prompts = prepare(train=sources, validation=None, validation_fraction=0.2)
    seen = Counter(prompts["train"])
    big, small = ([n for p, n in seen.items() if p.startswith(name)] for name in ("big", "small"))
    assert set(big) == {1}
    assert sum(small) == round(1.5 * len(big))
    assert max(small) - min(small) <= 1
    assert len(seen) + 10 == len({*seen, *prompts["validation"]}) == 50
    assert data.train.counts.repeated == seen.total() - 40
    assert data.audits["train"].duplicates.count == 0
    name, number = prompts["train"][-1].split()
    assert data.train.locate(seen.total() - 1) == f"{tmp_path / name}.jsonl:{int(number) + 1}"
    with pytest.raises(InputError, match="these weights would make"):
        prepare(train=[sources[0], {**sources[1], "weight": 1e6}])


@pytest.mark.parametrize(("mix", "expected"), [("down", (20, 10)), (90, (60, 30)), (9, (6, 3))])
def test_a_mix_repeats_a_row_only_when_its_source_is_used_up(
    prepare, tmp_path, capsys, mix, expected
):
    sources = [
        {"path": write_jsonl(tmp_path / f"{name}.jsonl", numbered(name, size)), "weight": weight}
        for name, size, weight in (("big", 40, 2), ("small", 10, 1))
    ]
    seen = Counter(prepare(train=sources, mix=mix)[1]["train"])
    said = " ".join(capsys.readouterr().out.split())
    for name, size, wanted in zip(("big", "small"), (40, 10), expected, strict=True):
        copies = [count for prompt, count in seen.items() if prompt.startswith(name)]
        assert (sum(copies), len(copies)) == (wanted, min(size, wanted))
        assert f"{wanted} from its {size}" in said


def test_a_sample_is_seeded_and_drawn_from_all_the_files_of_its_source(
    make_config, prepare, tmp_path
):
    (folder := tmp_path / "parts").mkdir()
    for name in "ab":
        write_jsonl(folder / f"{name}.jsonl", numbered(name, 100))
    drawn = prepare(train={"path": folder, "sample": 40})[1]["train"]
    assert len(set(drawn)) == 40 and {prompt[0] for prompt in drawn} == {"a", "b"}
    assert max(int(prompt.split()[1]) for prompt in drawn) > 80
    assert prepare(train={"path": folder, "sample": 0.2})[1]["train"] == drawn
    sampled = f"data.train={{path: {folder}, sample: 40}}"
    one, other = (inspect_data(make_config(sampled, f"seed={seed}"))["train"] for seed in (1, 2))
    assert one["token_sha256"] != other["token_sha256"]


def test_a_group_is_held_out_whole(prepare, tmp_path):
    grouped = [row for name in "abcdef" for row in numbered(name, 3, meta={"Customer": name})]
    path = write_jsonl(tmp_path / "rows.jsonl", grouped)
    options = {"train": path, "validation": None, "validation_fraction": 0.3}
    _, prompts = prepare(**options, group_by="meta.customer")
    train, held = ({prompt[0] for prompt in prompts[split]} for split in ("train", "validation"))
    assert (len(train), len(held), train & held) == (4, 2, set())
    with pytest.raises(InputError, match=r'rows.jsonl:1: has no "user"'):
        prepare(**options, group_by="user")
    write_jsonl(path, grouped[:3])
    with pytest.raises(InputError, match="all rows have the same meta"):
        prepare(**options, group_by="meta")


@given(st.lists(st.integers(0, 9), min_size=2).filter(lambda g: len(set(g)) > 1), st.data())
def test_groups_leave_both_sides_some_rows_and_share_none(groups, data):
    groups = np.array(groups)
    held = held_groups(groups, data.draw(st.integers(1, len(groups) - 1)), seed=1)
    assert 0 < held.sum() < len(groups)
    assert not set(groups[held]) & set(groups[~held])


def test_a_seeded_split_is_held_out(make_config):
    whole = inspect_data(make_config())["train"]
    splits = [
        inspect_data(
            make_config("data.validation=null", "data.validation_fraction=0.2", f"seed={seed}")
        )
        for seed in (1, 1, 2)
    ]
    assert splits[0] == splits[1]
    assert splits[0]["validation"]["token_sha256"] != splits[2]["validation"]["token_sha256"]
    assert (splits[0]["train"]["kept"], splits[0]["validation"]["kept"]) == (14, 3)
    assert splits[0]["train"]["tokens"] + splits[0]["validation"]["tokens"] == whole["tokens"]
