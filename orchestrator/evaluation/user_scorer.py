"""Loads and calls the user's own scorer."""

import importlib
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, RunFailed, first_line

Scorer = Callable[[str, dict[str, Any]], Any]


def load_scorer(name: str) -> Scorer:
    place, _, function = name.rpartition(":")
    if not place or not function.isidentifier():
        raise InputError(
            f"blind_test.scorer: write file.py:function or module:function, not {name!r}."
        )
    try:
        module = (
            _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        )
    except Exception as error:  # It is the user's code.
        raise InputError(
            f"blind_test.scorer: {place} cannot be imported: {first_line(error)}"
        ) from None
    scorer: Any = getattr(module, function, None)
    try:
        inspect.signature(scorer).bind("", {})
    except (TypeError, ValueError):
        raise InputError(
            f"blind_test.scorer: {place} needs `def {function}(answer, row)`."
        ) from None
    return scorer


def _import_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"raysft_scorer_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # For the modules beside it.
    spec.loader.exec_module(module)
    return module


def call_scorer(
    scorer: Scorer, answer: str, record: dict[str, Any], where: str
) -> dict[str, float]:
    try:
        result = scorer(answer, deepcopy(record))  # The other model is scored by it too.
        named = result if isinstance(result, Mapping) else {"score": result}
        scores = {str(name): float(value) for name, value in named.items() if value is not None}
    except Exception as error:  # It is the user's code.
        raise RunFailed(
            f"blind_test.scorer failed on {where}: {type(error).__name__}: {first_line(error)}. "
            "It should return a number, a bool, or a dict of them."
        ) from error
    if not all(map(math.isfinite, scores.values())):
        raise RunFailed(f"blind_test.scorer gave a score that isn't finite for {where}.")
    return scores
