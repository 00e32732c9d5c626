from functools import cache

import pytest

from trainers.modeling import loading

_skeleton = cache(loading.skeleton)


@pytest.fixture(autouse=True)
def _skeletons_are_built_once(monkeypatch):
    """A published model's takes longer to build than to plan for, and planning only reads it."""
    monkeypatch.setattr(loading, "skeleton", _skeleton)
