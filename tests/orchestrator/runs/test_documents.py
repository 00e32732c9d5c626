"""Records that lack a field, or have one of another type, are refused or read; they never crash."""

import copy
import json
import random

import pytest

from orchestrator import InputError
from orchestrator.runs.record import Record
from orchestrator.runs.sweep import SweepRecord
from tests.support.cli import raysft
from tests.support.folders import real_record, write_sweep  # noqa: F401

GONE = object()
WRONG = (GONE, None, "text", -1.5, float("inf"), True, [], ["text"], {}, {"a": "text"})


def places(document, depth=3):
    keys = document if isinstance(document, dict) else range(len(document))
    for key in keys:
        yield (key,)
        if depth > 1 and isinstance(document[key], dict | list):
            yield from ((key, *inner) for inner in places(document[key], depth - 1))


def spoilt(document, count):
    """Seeded copies, each with one field gone or of another type."""
    chance, every = random.Random(0), list(places(document))
    for _ in range(count):
        *parents, key = chance.choice([p for p in every if len(p) <= chance.choice([1, 3])])
        holder = changed = copy.deepcopy(document)
        for parent in parents:
            holder = holder[parent]
        if (value := chance.choice(WRONG)) is GONE:
            del holder[key]
        else:
            holder[key] = value
        yield changed


def statuses(capsys, file, count, *commands):
    found, whole = set(), file.read_text()
    for changed in spoilt(json.loads(whole), count):
        file.write_text(json.dumps(changed))
        try:
            (SweepRecord if file.name == "sweep.json" else Record).read(file)
        except InputError:
            if 2 in found:  # Every command refuses through this one reader.
                continue
        found |= {raysft(capsys, *command).status for command in commands}
    file.write_text(whole)
    return found


def test_a_run(make_config, train_on_gloo, data_files, capsys):
    # Every test row is seen, so that an eval which gets so far needs no worker.
    config = make_config(f"data.test={data_files['validation']}")
    folder = train_on_gloo(config).folder
    (folder / "metrics.jsonl").write_text("")  # Charts take long.
    commands = ("runs", folder), ("report", folder), ("report", folder, "--share"), ("eval", folder)
    assert statuses(capsys, folder / "record.json", 40, *commands) == {0, 2}


@pytest.mark.parametrize("file", ["sweep.json", "record.json"])
def test_a_sweep(real_record, tmp_path, capsys, file):  # noqa: F811
    trials, answers = [({"seed": 1}, "completed", [3, 2])], [("a", "b", "c", "b")]
    folder = write_sweep(tmp_path / "sweep", real_record, trials, answers)
    for metrics in folder.rglob("metrics.jsonl"):
        metrics.write_text("")
    assert statuses(capsys, folder / file, 60, ("runs", folder), ("report", folder)) == {0, 2}
