"""Whether stored scores can be believed: whose they are, and whether their rows were unseen."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

# The first release stored no `best` with an eval. It ended the folder's name with a digest of these
# versions, the test, the settings, the dtype and the record's `best`.
FIRST_VERSIONS, FIRST_DTYPES = (2, 1), ("auto", "float32", "bfloat16", "float16")


def identity(best: Mapping[str, Any]) -> dict[str, Any]:
    """What tells one of a folder's adapters from the others that it has held."""
    return {"step": best["step"], "val_loss": best["val_loss"]}


def is_of_current_adapter(
    scores: Mapping[str, Any], folder: str, record: Mapping[str, Any]
) -> bool:
    """`scores` are an eval's, and `folder` is the name of the one that holds them."""
    if not record["best"]:
        return False
    best = identity(record["best"])
    if "best" in scores:
        return bool(scores["best"] == best)
    test = scores.get("data", {}).get("input_sha256")
    described = (
        json.dumps([*FIRST_VERSIONS, test, scores.get("settings"), dtype, best], sort_keys=True)
        for dtype in FIRST_DTYPES
    )
    return any(folder.endswith(hashlib.sha256(d.encode()).hexdigest()[:8]) for d in described)


def is_of_trial(record: Mapping[str, Any], trial: Mapping[str, Any] | None) -> bool:
    """Whether a sweep's record is that trial's. It stays the last winner's while the sweep goes on."""
    if not (trial and record.get("best")):
        return False
    return identity(record["best"]) == {
        "step": trial["best_step"],
        "val_loss": trial["best_val_loss"],
    }


def leaked_rows(scores: Mapping[str, Any], record: Mapping[str, Any]) -> int:
    """How many of the scored rows are known to have been trained on. The first release scored all."""
    if "seen_rows" in scores:
        return 0
    own = record["data"].get("test", {})
    if scores.get("data", own).get("token_sha256") != own.get("token_sha256"):
        return 0
    return int(own.get("audit", {}).get("exact_leaks", {}).get("count", 0))


def main_metric(scores: dict[str, Any]) -> str | None:
    """The first that either side ever meets. It is never chosen by the size of its gain."""
    names = leading_metrics(scores)
    met = (name for name in names if scores["base"][name] or scores["adapter"][name])
    return next(met, names[0] if names else None)


def leading_metrics(scores: dict[str, Any]) -> list[str]:
    """Those that say whether an answer is right, the most telling first."""
    names = list(scores["gain"])
    own = [name for name in names if name.startswith("scorer.")]
    fields = [name for name in names if name.endswith(".accuracy") and name not in own]
    return [name for name in ("all_fields", *own, "exact_match", *fields) if name in names]


FAULTS = ("training_format", "stock_answer", "empty", "cut_off")
"""The metrics of which less is better."""
