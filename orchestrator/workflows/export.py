"""Exports the adapter as it is served, or a whole model in its base's own layout."""

import os
from collections.abc import Sequence
from pathlib import Path

from orchestrator import events
from orchestrator.config.loading import parse_overrides
from orchestrator.errors import InputError
from orchestrator.export.card import model_card
from orchestrator.export.destination import check_destination, drafting
from orchestrator.export.overlap import refuse_overlap
from orchestrator.export.serving import Written
from orchestrator.models.model import AMENDING_KEYS, Model
from orchestrator.runs.latest_test import latest_test
from orchestrator.runs.result import Result, open_result
from trainers.storage.stores import is_uri

CHANGEABLE = ("model.path", "model.dtype")


def export_run(
    path: Path,
    overrides: Sequence[str],
    *,
    merge: bool = False,
    to: Path | None = None,
    gguf: str | None = None,
    push: str | None = None,
    public: bool = False,
    check: bool = True,
) -> None:
    """`gguf` is that file's type."""
    if public and not push:
        raise InputError("--public applies to what is pushed. Give --push OWNER/NAME too.")
    result = open_result(path, overrides, "export", CHANGEABLE)
    whole = merge or result.full or bool(gguf)
    dtype = _asked_dtype(result, overrides, whole=whole)
    default = "gguf" if gguf else "merged" if merge and not result.full else "export"
    target = result.folder.path / default if to is None else to.expanduser().absolute()
    base = _base(result, needed=whole)
    _check_target(target, result, base)
    result.warn_if_unfinished()

    from orchestrator.export.gguf import LlamaCpp
    from orchestrator.export.hub import check_push, push_folder
    from orchestrator.export.writing import write_export

    llama_cpp = LlamaCpp.find(gguf) if gguf else None
    if push:
        check_push(push, public=public)
    record, kind = result.record, "model" if whole else "adapter"
    best = record.best.document() if record.best and not result.edited else None
    # For a later stage, which PEFT's settings would not tell.
    amended = result.config.model.model_dump(include=AMENDING_KEYS, exclude_defaults=True)
    manifest = {"name": record.name, "kind": kind, "best": best, "model": amended}
    with drafting(target, manifest) as draft:
        written = write_export(
            result, base, draft, dtype if whole else None, llama_cpp, check=check
        )
        scores = latest_test(result.folder.path, record)
        card = model_card(record, scores, written, whole=whole, edited=result.edited)
        (draft / "README.md").write_text(card, encoding="utf-8")
    _announce(written, kind, target, result.config.model.path)
    if push:
        events.say(f"Pushed: {push_folder(target, push, public=public)}", "strong")


def _asked_dtype(result: Result, overrides: Sequence[str], *, whole: bool) -> str:
    dtype = result.config.model.dtype if "model.dtype" in parse_overrides(overrides) else "auto"
    if dtype != "auto" and not whole:
        raise InputError(
            "model.dtype sets the precision of merged weights. Add --merge, or drop it."
        )
    return dtype


def _base(result: Result, *, needed: bool) -> Model | None:
    """None if it is not on this machine, and the adapter is right without a look at it."""
    from trainers.merging.portable import may_be_wrapped

    path, trained = Path(result.config.model.path), result.record.model
    here = os.path.exists(path)  # noqa: PTH110 (never raises)
    absent = path.is_absolute() and not here and str(path) == trained.path
    section = result.config.model
    needed = needed or bool(section.quantize or section.special_tokens or section.rope_scaling)
    if needed or not absent or may_be_wrapped(trained.type or ""):
        return result.open_base()
    events.say(f"{path} is not here, so the adapter's shapes were not checked against it.")
    return None


def _check_target(target: Path, result: Result, base: Model | None) -> None:
    try:
        refuse_overlap(target, result, base.spec.folder if base else None)
        check_destination(target)
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read ({error.strerror}). Name another folder with --to."
        ) from None


def _announce(written: Written, kind: str, target: Path, base: str) -> None:
    for note in [*written.notes, written.checked]:
        events.say(note)
    events.say(f"Exported the {kind}, with tokenizer and card: {target}", "strong")
    if commands := written.commands(str(target), "BASE" if is_uri(base) else base):
        events.say("\n  ".join(["To serve it:", *commands]))
