import json
import random

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import inspect_data
from orchestrator.data.audit import repeats_among
from orchestrator.data.similarity import near_duplicates
from tests.support import plain
from tests.support.cli import raysft, write_config
from tests.support.tiny import chat, write_jsonl

PREAMBLE = "Below is a report from one of our clusters. Read it with care and then name the team that owns it:"
REPORT = (
    "the disk on node seven filled up overnight and now every pod that writes logs is stuck pending"
)
CHINESE = "训练任务在第三个节点上因为显存不足而失败，请问应该如何排查这个问题"  # noqa: RUF001


def test_duplicates_conflicts_and_leaks_are_found_and_placed(make_config, tmp_path, capsys):
    train = [chat(f"{PREAMBLE} fault {n}", "a") for n in range(10)]
    train += [
        chat(REPORT, "a"),
        chat(REPORT, "a"),
        chat(REPORT, "b"),
        chat("Who?", "a", "And?", "b"),
    ]
    train += [chat(CHINESE, "a")]
    held = [
        chat(f"{PREAMBLE} fault 99", "a"),
        chat(f"{PREAMBLE} fault 3", "other"),
        chat(REPORT.replace("seven", "nine"), "a"),
        chat(f"{PREAMBLE.upper()}  FAULT 4!", "a"),
        chat(CHINESE.replace("三", "五"), "a"),
    ]
    files = {"train": train, "validation": held, "test": [chat("Who?"), chat("And?")]}
    overrides = [
        f"data.{name}={write_jsonl(tmp_path / name, rows)}" for name, rows in files.items()
    ]
    config = write_config(make_config(*overrides), tmp_path / "c.yaml")
    result = raysft(capsys, "data", config, "--json")
    found = {
        (split, kind): (finding["count"], finding["examples"])
        for split, counts in json.loads(result.out.replace(f"{tmp_path}/", "")).items()
        for kind, finding in counts["audit"].items()
        if isinstance(finding, dict) and finding.get("count")
    }
    near = [["validation:3", "train:11"], ["validation:4", "train:5"], ["validation:5", "train:15"]]
    assert found.pop(("train", "conflicts"))[0] == 1
    assert found == {
        ("train", "duplicates"): (1, [["train:12", "train:11"]]),
        ("validation", "exact_leaks"): (1, [["validation:2", "train:4"]]),
        ("validation", "near_leaks"): (3, near),
        ("test", "exact_leaks"): (1, [["test:1", "train:14"]]),
    }
    assert "validation: 4 of 5 prompts leak from train (1 exactly, 3 nearly)" in result.err
    assert f"train:12 repeats {tmp_path}/train:11" in raysft(capsys, "data", config).out


def test_prompts_that_differ_in_a_vowel_sign_are_no_leak(make_config, tmp_path):
    prompts = {"train": "दिन क्या है?", "validation": "दान क्या है?"}
    files = [f"data.{n}={write_jsonl(tmp_path / n, [chat(p, 'a')])}" for n, p in prompts.items()]
    assert inspect_data(make_config(*files))["validation"]["audit"]["near_leaks"]["count"] == 0


def test_lengths_are_from_before_the_cut_and_its_cost_is_counted(make_config, tmp_path):
    rows = [chat("disk", "full")] * 8 + [chat("disk", "full " * 50), chat("disk " * 70, "full")]
    config = make_config(
        f"data.train={write_jsonl(tmp_path / 'r.jsonl', rows)}", "data.max_length=30"
    )
    whole = plain.encoded(config.model.path, config.data.train[0])
    short, cut, dropped = (len(tokens) for tokens, _ in whole[-3:])
    train = inspect_data(config)["train"]
    assert train["audit"]["lengths"] == {"p50": short, "p90": cut, "p99": dropped, "max": dropped}
    labels = sum(int((labels != -100).sum()) for _, labels in whole)
    assert train["audit"]["lost_labelled_tokens"] == labels - train["labelled_tokens"] > 0


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), min_size=1))
def test_repeats_equal_a_count_by_sets(rows):
    duplicates, conflicts = repeats_among(np.arange(len(rows)), *np.array(rows).T)
    assert len(duplicates) == len(rows) - len(set(rows))
    assert all(rows[a] == rows[b] and a > b for a, b in duplicates)
    disputed = {p for p, a in rows for q, b in rows if p == q and a != b}
    assert sorted(rows[a][0] for a, _ in conflicts) == sorted(disputed)


def test_near_duplicates_are_nearly_all_found_and_none_invented():
    chance = random.Random(0)
    vocabulary = [chance.getrandbits(32) for _ in range(300)]
    train = [chance.choices(vocabulary, k=21) for _ in range(3000)]
    # Two words changed leave 16 of 20 pairs, which is the threshold; three leave 14.
    held = [
        [0 if place in ((3, 9), (3, 9, 15))[row % 2] else word for place, word in enumerate(words)]
        for row, words in enumerate(train[::10])
    ]

    def words(rows):
        return pa.array(rows, pa.list_(pa.uint32()))

    found = near_duplicates(words(held), lambda: map(words, (train[:1000], train[1000:])), 3000)
    assert found.items() <= {row: row * 10 for row in range(0, 300, 2)}.items()
    assert len(found) >= 145
