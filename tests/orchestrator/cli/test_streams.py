"""Commands whose output nobody reads, in processes of their own."""

import json
import os
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-P", "-m", "orchestrator"]


@pytest.fixture
def unread():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize(
    ("arguments", "redirection", "status", "said"),
    [
        ("--help", "", 0, ""),
        ("runs . --json", "", 0, ""),
        ("runs .", ">&- <&-", 0, ""),
        ("runs .", ">/dev/full", 0, "warning: the output cannot be written"),
        ("runs absent", "2>&1", 2, ""),
        ("train absent.yaml", "2>&- >/dev/full", 2, ""),
        ("trian", "2>/dev/full", 2, ""),
    ],
)
def test_the_exit_status_is_that_of_the_work(
    tmp_path, unread, arguments, redirection, status, said
):
    command = ["sh", "-c", f'"$@" {arguments} {redirection}', "sh", *COMMAND]
    ended = subprocess.run(command, cwd=tmp_path, stdout=unread, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr.partition(" (")[0]) == (status, said)


def test_a_program_that_calls_the_api_goes_on_too(unread):
    program = "from orchestrator.cli.terminal import Terminal; Terminal().say('a'); exit(7)"
    assert subprocess.run([sys.executable, "-c", program], stdout=unread).returncode == 7


def test_an_ascii_locale_still_names_and_shows_any_run(tmp_path):
    (folder := tmp_path / "запуск").mkdir()
    (folder / "sweep.json").write_text(json.dumps({"status": "finished", "trials": []}))
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for more, shown in (({}, "запуск"), ({"PYTHONIOENCODING": "ascii"}, r"\u0437\u0430")):
        env = os.environ | ascii_only | more
        assert shown in subprocess.check_output([*COMMAND, "runs", tmp_path], env=env, text=True)
