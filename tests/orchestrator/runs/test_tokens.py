"""A run goes on from its own token files, and makes them again if they are damaged."""

import shutil

import pytest

from orchestrator import InputError
from orchestrator.data.tokens.writer import token_sha256
from tests.support.runs import assert_same_curves, evaluate_on_gloo
from tests.support.tiny import CHATML
from trainers.batching.tokens import TokenFile


def zeroed(data):
    middle = len(data) // 2
    return data[: middle - 300] + bytes(600) + data[middle + 300 :]


def test_damaged_tokens_are_made_again(make_config, train_on_gloo, data_files):
    keys = ["data.validation=null", "data.validation_fraction=0.3", "blind_test.max_new_tokens=2"]
    unbroken = train_on_gloo(make_config("name=unbroken", *keys))
    config = make_config(*keys)
    tokens = train_on_gloo(config, pause_at=3).folder / "tokens"
    train, validation = tokens / "train.arrow", tokens / "validation.arrow"
    whole = train.read_bytes()
    train.write_bytes(zeroed(whole))
    validation.write_bytes(validation.read_bytes()[:-50])
    run = train_on_gloo(config)
    assert_same_curves(run.curves, unbroken.curves)
    assert (train.read_bytes(), run.record["data"]) == (whole, unbroken.record["data"])

    shutil.rmtree(tokens)
    # Two of the 17 rows share a prompt.
    assert evaluate_on_gloo(run.folder, [f"data.test={data_files['train']}"])["seen_rows"] == 16
    train_on_gloo(config)
    assert train.read_bytes() == whole


def test_no_damage_to_what_the_workers_read_goes_unnoticed(make_config, copy_of_run, tmp_path):
    def read(path):
        tokens = TokenFile(path)
        sequences = map(tokens.sequence, range(len(tokens.lengths)))
        pairs = [(s.input_ids.tolist(), s.labelled.tolist()) for s in sequences]
        return pairs, [
            a.tolist() for a in (tokens.lengths, tokens.labelled_counts, tokens.starts_row)
        ]

    run = copy_of_run(make_config(), pause_at=3)
    file, copy = run.folder / "tokens/validation.arrow", tmp_path / "copy.arrow"
    whole, digest = file.read_bytes(), run.record["data"]["validation"]["token_sha256"]
    assert token_sha256(file) == digest
    for start in range(0, len(whole), 8):
        copy.write_bytes(whole[:start] + bytes(8) + whole[start + 8 :])
        assert token_sha256(copy) != digest or read(copy) == read(file)


def test_a_changed_template_file_is_still_refused(make_config, train_on_gloo, tmp_path):
    (template := tmp_path / "t.jinja").write_text(CHATML)
    train_on_gloo(config := make_config(f"model.template={template}"), pause_at=1)
    template.write_text("Note.\n" + CHATML)
    with pytest.raises(InputError, match=r"would change: model\.template"):
        train_on_gloo(config)
