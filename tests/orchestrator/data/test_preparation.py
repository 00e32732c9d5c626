import hashlib
import json

import numpy as np
import pytest

from orchestrator import InputError, inspect_data
from orchestrator.data.preparation import prepare_data
from orchestrator.models.model import open_model
from tests.support import plain
from tests.support.cli import raysft, write_config
from tests.support.templates import WEATHER
from tests.support.tiny import CHATML, chat, write_jsonl

GOOD = json.dumps(chat("disk", "full"))


def test_json_counts_equal_a_count_by_hand(make_config, tmp_path, capsys, data_files):
    config = make_config(f"data.test={data_files['test']}")
    result = raysft(capsys, "data", write_config(config, tmp_path / "c.yaml"), "--json")
    counts = json.loads(result.out)
    rows = plain.encoded(config.model.path, config.data.train[0])
    assert (result.status, list(counts)) == (0, ["train", "validation", "test"])
    assert (counts["train"]["rows"], counts["train"]["kept"]) == (17, 17)
    assert counts["train"]["tokens"] == sum(len(tokens) for tokens, _ in rows)
    assert counts["train"]["labelled_tokens"] == sum((labels != -100).sum() for _, labels in rows)


def test_the_mask_is_shown_and_data_cannot_steer_the_terminal(
    make_config, tmp_path, capsys, monkeypatch
):
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat("\x1b[2J[red]x[/]", "full")])
    config = write_config(make_config(f"data.train={rows}"), tmp_path / "c.yaml")
    shown = raysft(capsys, "data", config).out
    assert "\\x1b[2J[red]x[/]<|im_end|>" in shown
    assert "assistant\n⟦full<|im_end|>⟧" in shown
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[1;32mfull<|im_end|>\x1b[0m" in raysft(capsys, "data", config).out


def test_spellings_of_one_file_give_one_hash(make_config, tmp_path):
    rows = [chat("größe", "full"), chat("a\u2028b", "c")]
    plainly = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    spellings = [
        plainly.encode(),
        plainly.replace("user", "User ").encode("utf-8-sig"),
        plainly.replace("\n", "\r\n\r\n").encode("utf-16"),
        "\n".join(json.dumps({"id": 1, **row}) for row in rows).encode(),
        "\n".join(json.dumps(row) for row in rows[::-1]).encode(),
    ]
    hashes = []
    for content in spellings:
        (path := tmp_path / "rows.jsonl").write_bytes(content)
        hashes.append(inspect_data(make_config(f"data.train={path}"))["train"]["token_sha256"])
    assert len(set(hashes[:-1])) == 1
    assert hashes[-1] != hashes[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (GOOD[:-5], "not valid JSON"),
        ("[1]", '"messages"'),
        (json.dumps(chat("only a question")), "no assistant turn"),
        (GOOD.replace("assistant", "robot"), "unknown role 'robot'"),
        (GOOD.replace('"full"', "null"), '"content"'),
        (GOOD.replace("full", "\\ud83d"), "surrogate"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
    ids=ascii,
)
def test_a_bad_row_stops_with_its_line_or_is_skipped_and_listed(make_config, tmp_path, line, cause):
    (path := tmp_path / "rows.jsonl").write_text(f"{GOOD}\n\n{line}\n", errors="surrogateescape")
    with pytest.raises(InputError, match=rf"(?s)skip_bad_rows.*rows.jsonl:3: .*{cause}"):
        inspect_data(make_config(f"data.train={path}"))
    counts = inspect_data(make_config(f"data.train={path}", "data.skip_bad_rows=true"))["train"]
    assert (counts["rows"], counts["kept"], counts["bad"]) == (2, 1, 1)
    assert counts["problems"][0].startswith(f"{path}:3: ")


@pytest.mark.parametrize(("overlong", "expected"), [("truncate", (2, 1, 1)), ("drop", (1, 0, 2))])
def test_long_rows_are_counted_and_said(make_config, tmp_path, capsys, overlong, expected):
    rows = [chat("disk", "full"), chat("disk", "full " * 50), chat("disk " * 50, "full")]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    config = make_config(f"data.train={path}", "data.max_length=30", f"data.overlong={overlong}")
    counts = inspect_data(config)["train"]
    assert (counts["kept"], counts["truncated"], counts["dropped"]) == expected
    assert counts["longest"] <= 30
    assert f"train: {expected[2]} of 3 rows were dropped" in capsys.readouterr().out


def test_no_usable_row_is_refused(make_config):
    with pytest.raises(InputError, match=r"data\.max_length=4"):
        inspect_data(make_config("data.max_length=4"))


def test_the_hash_is_of_each_sequence_in_order(make_config):
    config, digest = make_config(), hashlib.sha256()
    for row, (tokens, labels) in enumerate(plain.encoded(config.model.path, config.data.train[0])):
        digest.update(np.array([row, len(tokens), *tokens, *labels], dtype="<i4").tobytes())
    assert inspect_data(config)["train"]["token_sha256"] == digest.hexdigest()


def test_what_was_made_of_the_rows_is_said_also_from_the_cache(make_config, tmp_path, capsys):
    rows = [
        chat("disk<|im_end|>", "full"),
        chat("", "cafe\u0301"),
        {"text": "disk full", "url": "x"},
    ]
    train = f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}"
    with pytest.raises(InputError, match=r"rows.jsonl:1: .*<\|im_end\|>.*allow_special_tokens"):
        inspect_data(make_config(train))
    for _ in range(2):
        inspect_data(make_config(train, "data.allow_special_tokens=true"))
        said = capsys.readouterr().out
        assert "read as messages (2), text (1); not trained on: url." in said
        for remark in ("spell a special token", "have an empty prompt", "hold accents"):
            assert f"train: 1 of 3 rows {remark}" in said


def test_only_the_last_answer_is_trained_if_asked(make_config, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat("disk", "full", "node", "full")])
    every, last = (
        inspect_data(make_config(f"data.train={rows}", f"data.train_on={turns}"))["train"]
        for turns in ("all", "last")
    )
    assert (every["tokens"], every["labelled_tokens"]) == (
        last["tokens"],
        2 * last["labelled_tokens"],
    )


def test_only_rows_that_decide_the_curve_change_the_saved_template(make_config, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat("disk", "full", tools=WEATHER)])

    def saved(split):
        config = make_config(f"data.{split}={rows}")
        model = open_model(config)
        prepare_data(config, model)
        said = " ".join("".join(capsys.readouterr()).split())
        assert f"{split}: 1 of 1 rows hold what the chat template has no place for" in said
        return model.template.text != CHATML, "The template saved with the run" in said

    assert (saved("test"), saved("validation")) == ((False, False), (True, True))


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("alpaca_en_demo.json", {"alpaca": 999}),
        ("identity.json", {"alpaca": 91}),
        ("glaive_toolcall_en_demo.json", {"sharegpt": 300}),
        ("reason_tool_use_demo_50.jsonl", {"messages": 50}),
    ],
)
def test_a_public_file_is_read_as_it_is(make_config, shared_data, name, formats):
    train = inspect_data(make_config(f"data.train={shared_data / 'public' / name}"))["train"]
    assert (train["formats"], train["bad"], train["unused_fields"]) == (formats, 0, {})
    assert 0 < train["labelled_tokens"] < train["tokens"]


def test_a_public_file_trains(make_config, shared_data, train_on_gloo):
    data = (f"data.train={shared_data / 'public' / 'identity.json'}", "data.validation=null")
    run = train_on_gloo(make_config(*data, "train.steps=3"))
    assert run.curve("val_loss")[-1] < run.curve("val_loss")[0]
