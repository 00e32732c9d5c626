"""Folders, globs, limits, weights, groups and the hub, through `raysft data`."""

import gzip
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError, inspect_data, load_config
from orchestrator.data.preparation import prepare_data
from orchestrator.data.tokens import chunks
from orchestrator.data.tokens.sampling import held_groups
from orchestrator.evaluation.questions import read_questions
from orchestrator.models.model import open_model
from tests.support.tiny import chat, write_jsonl
from trainers.batching.tokens import TokenFile

COMMIT = "c" * 40


def rows(name, count, **fields):
    return [chat(f"{name} {number}", "full", **fields) for number in range(count)]


@pytest.fixture
def prepare(make_config):
    """Gives the data, and the prompt of each row of each split."""

    def run(**data):
        config = load_config(make_config(), {f"data.{key}": value for key, value in data.items()})
        model = open_model(config)
        prepared = prepare_data(config, model)
        prompts = {}
        for split in prepared.splits:
            file = TokenFile(split.tokens)
            texts = [model.template.decode(file.sequence(i).input_ids) for i in range(file.rows)]
            prompts[split.name] = [text.split("\n")[1].removesuffix("<|im_end|>") for text in texts]
        return prepared, prompts

    return run


def test_folders_and_globs_are_read_in_order_up_to_a_limit(prepare, tmp_path, capsys):
    (folder := tmp_path / "set [v2]" / ".cache").mkdir(parents=True)
    write_jsonl(folder / "hidden.jsonl", rows("hidden", 1))
    folder = folder.parent
    write_jsonl(folder / "part-10.jsonl", rows("ten", 2))
    (folder / "part-2.csv.gz").write_bytes(gzip.compress(b"prompt,response\ntwo,full\n"))
    for name in ("README.md", "dataset_info.json", "notes.txt", "_extra.jsonl"):
        (folder / name).write_text("{}")
    assert prepare(train=folder)[1]["train"] == ["two", "ten 0", "ten 1"]
    assert f"not read from {folder}: _extra.jsonl, notes.txt." in capsys.readouterr().out
    sources = [{"path": folder, "rows": 2}, folder / "*.jsonl"]
    assert prepare(train=sources)[1]["train"] == ["two", "ten 0", "ten 0", "ten 1"]
    write_jsonl(folder / "test.jsonl", rows("held", 1))
    assert prepare(train=folder)[1]["train"] == ["two", "ten 0", "ten 1"]
    assert "as files of another split: test.jsonl." in capsys.readouterr().out
    with pytest.raises(InputError, match=r"data.train: .*\*.parquet: matches no file"):
        prepare(train=folder / "*.parquet")


def test_the_encoding_decides_the_rows_also_when_they_are_cached_or_read_again(prepare, tmp_path):
    (table := tmp_path / "t.csv").write_bytes(b"prompt,response\nplain,full\ncaf\xe9,full\n")
    with pytest.raises(InputError, match=r"t.csv:3: not UTF-8 text.*data\.encoding"):
        prepare(train=table, skip_bad_rows=True)
    assert prepare(train=table, encoding="cp1252")[1]["train"] == ["plain", "café"]
    data, prompts = prepare(train={"path": table, "encoding": "cp1251"}, encoding="cp1252")
    assert prompts["train"] == ["plain", "cafй"]
    assert [record.value()["prompt"] for _, record in data.train.records([1])] == ["cafй"]


def test_weights_repeat_rows_but_never_a_held_out_one(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 7)
    paths = [
        write_jsonl(tmp_path / f"{n}.jsonl", rows(n, size))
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


def test_a_group_is_held_out_whole(prepare, tmp_path):
    grouped = [row for name in "abcdef" for row in rows(name, 3, meta={"Customer": name})]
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


def test_test_rows_of_any_format_become_questions(prepare, make_config, tmp_path):
    (table := tmp_path / "t.csv").write_text('Ticket;Fix;gold\nslow;wait;\nlost;;"{""a"": 1}"\n')
    (array := tmp_path / "t.json").write_text(
        json.dumps([{"query": "a"}, {"query": "b", "response": 2}])
    )
    data, _ = prepare(
        test=[{"path": table, "columns": {"prompt": "Ticket", "response": "Fix"}}, array]
    )
    questions = read_questions(data.test, open_model(make_config()).template)
    assert [(q.source.rpartition("/")[2], q.reference, q.gold) for q in questions] == [
        ("t.csv:2", "wait", None),
        ("t.csv:3", None, {"a": 1}),
        ("t.json:1: item 1", None, None),
        ("t.json:1: item 2", "2", None),
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"data.train": [{"path": "a", "wieght": 1}]}, "Did you mean weight"),
        ({"data.train": [{"path": "a", "weight": 1}, "b"]}, "on every source or on none"),
        ({"data.train": {"path": "a", "hub": "b"}}, "either `path` or `hub`"),
        ({"data.test": {"path": "a", "weight": 1}}, "data.test takes no `weight`"),
        ({"data.train": {"path": "ftp://bucket/a"}}, "data.train.*s3://"),
        ({"data.train": ["a", "b"], "data.train.rows": 1}, "several sources"),
    ],
)
def test_a_source_that_makes_no_sense_is_refused(make_config, data, message):
    with pytest.raises(InputError, match=message):
        load_config(make_config(), data)


def test_an_override_adds_to_the_only_source(make_config):
    assert inspect_data(make_config("data.train.rows=3"))["train"]["rows"] == 3


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback, with one dataset. Gives the names of the files that were downloaded."""
    files = {
        name: "".join(json.dumps(row) + "\n" for row in rows(name, 2)).encode()
        for name in (
            *("en/a-0.jsonl", "en/a-1.jsonl", "en/a-test.jsonl", "en/b.jsonl"),
            *("de/train.jsonl", "de/dev.jsonl", "de/train_test.jsonl"),
        )
    }
    english = [{"split": "train", "path": "en/a-*"}, {"split": "extra", "path": ["**/b.jsonl"]}]
    configs = [
        {"config_name": "en", "data_files": english},
        {"config_name": "de", "data_dir": "de"},
    ]
    siblings = [{"rfilename": name} for name in ("README.md", *files)]
    info = {"id": "org/set", "sha": COMMIT, "siblings": siblings, "cardData": {"configs": configs}}
    pages = {f"/datasets/org/set/resolve/{COMMIT}/{name}": body for name, body in files.items()}
    pages["/api/datasets/org/set"] = json.dumps(info).encode()
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = pages.get(self.path.partition("?")[0], b"")
            self.send_response(200 if body else 404)
            self.send_header("X-Error-Code", "" if body else "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{abs(hash(body))}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            downloads.extend(self.path.split(f"{COMMIT}/")[1:])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name in ("HUGGINGFACE_CO_URL_TEMPLATE", "ENDPOINT"):
            monkeypatch.setattr(
                constants, name, getattr(constants, name).replace(constants.ENDPOINT, address)
            )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield downloads
        server.shutdown()


def test_a_hub_dataset_by_subset_and_split_and_then_offline(prepare, hub, monkeypatch, capsys):
    english, german = ({"hub": "org/set", "subset": name} for name in ("en", "de"))
    _, prompts = prepare(
        train={**english, "rows": 1}, validation=german, test={**english, "split": "extra"}
    )
    assert prompts["train"] == ["en/a-0.jsonl 0"]
    assert hub == ["en/a-0.jsonl", "de/dev.jsonl", "en/b.jsonl"]
    assert "another split in org/set: en/a-test.jsonl" in capsys.readouterr().out
    assert prepare(train=german)[1]["train"] == ["de/train.jsonl 0", "de/train.jsonl 1"]
    for source, message in [
        ({"hub": "org/set"}, "needs `subset`, one of en, de"),
        ({**english, "split": "train[:5]"}, "one of train, extra; `rows`"),
        ({"hub": "org/absent"}, "no dataset on the hub"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare(train=source)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(prepare(train={**english, "rows": 2})[1]["train"]) == 2
    assert "using the cached copy of org/set" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"en/a-1.jsonl of org/set could not be downloaded"):
        prepare(train=english)
