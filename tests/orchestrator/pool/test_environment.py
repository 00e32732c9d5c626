import os

import pytest

from orchestrator.pool.environment import with_variables


def test_variables_come_back_after_an_error_and_others_keep_their_changes(monkeypatch):
    names = ("CHANGED", "UNSET", "ADDED", "OTHER")
    for name in names:
        monkeypatch.setenv(name, "before")
    monkeypatch.delenv("ADDED")
    with pytest.raises(KeyError), with_variables({"CHANGED": "1", "UNSET": None, "ADDED": "2"}):
        os.environ["OTHER"] = "3"
        assert [os.environ.get(name) for name in names] == ["1", None, "2", "3"]
        raise KeyError
    assert [os.environ.get(name) for name in names] == ["before", "before", None, "3"]
