"""Which files of a folder or a glob each split takes."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError
from orchestrator.config.data_section import Source
from orchestrator.data.readers import sources
from orchestrator.data.readers.sources import find_files, named_files
from orchestrator.data.readers.split_names import files_for, splits_named_by

HELD = (
    "test", "Validation", "dev", "val", "valid", "eval", "heldout", "held-out", "hold_out",
    "e2e_devset", "testset_w_refs", "blind", "test-00000-of-00002", "myTest", "SFTTest", "test2",
    "train_test", "trainval", "testdata", "TEST", "tests/a", "en/dev/part-0", "train/val", "测试集",
    "中文测试集", "testv2", "testa",
)  # fmt: skip
PLAIN = (
    "train", "latest", "contest", "protests", "devices", "devops", "interval", "medieval",
    "values", "testimony", "invalid", "household", "retrieval", "train_test_split/train",
    "测试用例",
)  # fmt: skip


@pytest.fixture
def write(tmp_path, monkeypatch):
    (folder := tmp_path / "test").mkdir()  # Folders above the one that is named say nothing.
    monkeypatch.chdir(folder)

    def files(*names, text='{"prompt": "q", "response": "a"}\n'):
        for path in map(Path, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    return files


def source(place):
    return Source(uri=place) if "://" in place else Source(path=Path(place).absolute())


def taken(split, place, *others):
    files = find_files(split, [source(place)], [source(other) for other in others])
    return [str(file.path.relative_to(Path.cwd())) for file in files]


@pytest.mark.parametrize("place", ["d", "d/**/*.jsonl"])
def test_training_takes_no_file_that_is_named_for_another_split(write, place):
    write(*(f"d/{name}.jsonl" for name in HELD + PLAIN))
    assert set(taken("train", place)) == {f"d/{name}.jsonl" for name in PLAIN}
    assert len(named_files("train", [source(place)])) == len(HELD + PLAIN)


def test_each_split_takes_its_own_files_of_one_folder(write):
    write("d/train.jsonl", "d/more.jsonl", "d/dev.jsonl", "d/eval.jsonl")
    assert [taken(split, "d") for split in ("train", "validation", "test")] == [
        ["d/more.jsonl", "d/train.jsonl"],
        ["d/dev.jsonl"],
        ["d/eval.jsonl"],
    ]
    write("e/test.jsonl", "e/hard.jsonl")
    assert taken("test", "e") == ["e/hard.jsonl", "e/test.jsonl"]


def test_what_is_asked_for_by_name_is_used_and_nothing_else_stands_in(write):
    write("d/dev-1.jsonl", "d/dev-test.jsonl", "dev/a.jsonl")
    assert taken("train", "d/dev-test.jsonl") == ["d/dev-test.jsonl"]
    assert taken("train", "d/dev-*") == ["d/dev-1.jsonl"]
    assert taken("train", "dev") == ["dev/a.jsonl"]
    with pytest.raises(InputError, match=r"data.train: .* only files of another split: dev-1"):
        taken("train", "d")


def test_a_file_that_another_split_names_is_not_trained_on(write):
    write("d/a.jsonl", "d/gold.jsonl", "d/kept/x.jsonl")
    Path("link.jsonl").symlink_to("d/gold.jsonl")
    assert taken("train", "d", "link.jsonl", "d/kept", "absent") == ["d/a.jsonl"]
    assert taken("train", "d/*.jsonl", "d/g*") == ["d/a.jsonl"]
    assert taken("train", "d/kept", "d") == ["d/kept/x.jsonl"]
    assert taken("test", "d", "d/kept") == ["d/a.jsonl", "d/gold.jsonl"]
    assert taken("test", "d/kept", "d") == ["d/kept/x.jsonl"]
    with pytest.raises(InputError, match="only files of another split"):
        taken("validation", "d", "d")


def test_objects_of_a_store_are_told_apart_by_their_uris(write, monkeypatch):
    write("one/a.jsonl", "one/gold.jsonl", "one/val.jsonl", "two/gold.jsonl")
    copies = {"s3://b/d/": "one", "s3://b/d/*.jsonl": "one/*.jsonl"}
    monkeypatch.setattr(
        sources, "local_data", lambda u: Path.cwd() / copies.get(u, "two/gold.jsonl")
    )
    for place in copies:
        assert taken("train", place, "s3://b/d/gold.jsonl") == ["one/a.jsonl"]
        assert len(taken("train", place, "s3://b/other/gold.jsonl")) == 2


def test_a_saved_dataset_dict_gives_each_split_its_folder(write):
    write("d/dataset_dict.json", "d/train/state.json", "d/train/cache-0123456789abcdef.arrow")
    write(*(f"d/{split}/data-00000-of-00001.arrow" for split in ("train", "test", "challenge")))
    for split in ("train", "test"):
        assert taken(split, "d") == [f"d/{split}/data-00000-of-00001.arrow"]
    assert taken("train", "d/challenge") == ["d/challenge/data-00000-of-00001.arrow"]


def test_a_key_in_the_folder_is_no_data_and_a_lone_row_is(write, capsys):
    write("d/gcp-key.json", text='{\n"type": "service_account",\n"user": "me"\n}')
    write("d/one.json")
    write("d/bad.json", text='{"messages": 3}')
    assert taken("train", "d") == ["d/bad.json", "d/one.json"]
    assert "gcp-key.json" in capsys.readouterr().out


@given(st.sets(st.sampled_from(HELD + PLAIN)), st.sampled_from(["validation", "test"]))
def test_no_named_file_is_both_trained_on_and_held_out(names, split):
    named = {Path(name): splits_named_by(Path(name)) for name in names}
    both = set(files_for("train", named)) & set(files_for(split, named))
    assert not any(named[path] for path in both)
