"""Exports the adapter as it is served, or a whole model in its base's own layout."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.loading import parse_overrides
from orchestrator.errors import InputError, RunFailed, first_line
from orchestrator.export.card import model_card
from orchestrator.export.companions import set_template_defaults
from orchestrator.export.destination import check_destination, drafting
from orchestrator.export.overlap import refuse_overlap
from orchestrator.models.model import Model
from orchestrator.runs.result import Result, open_result
from trainers.events import WorkerError
from trainers.storage.stores import is_uri

CHANGEABLE = ("model.path", "model.dtype")


def export_run(
    path: Path,
    overrides: Sequence[str] | Mapping[str, Any],
    *,
    merge: bool = False,
    to: Path | None = None,
) -> dict[str, Any]:
    """Gives the content of export.json, and the folder as `path`."""
    result = open_result(path, overrides, "export", CHANGEABLE)
    whole = merge or result.full
    dtype = result.config.model.dtype if "model.dtype" in parse_overrides(overrides) else "auto"
    if dtype != "auto" and not whole:
        raise InputError(
            "model.dtype sets the precision of merged weights. Add --merge, or drop it."
        )
    default = result.folder.path / ("merged" if merge and not result.full else "export")
    target = default if to is None else to.expanduser().absolute()
    base = _base(result, needed=whole)
    try:
        refuse_overlap(target, result, base.spec.folder if base else None)
        check_destination(target)
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read ({error.strerror}). Name another folder with --to."
        ) from None
    result.warn_if_unfinished()
    record = result.record
    if result.edited:
        record = record.model_copy(update={"best": None, "blind_test": None})
    manifest = {
        "name": record.name,
        "kind": "model" if whole else "adapter",
        "best": record.best and record.best.document(),
    }
    from safetensors import SafetensorError

    from orchestrator.export.weights import write_adapter, write_model

    try:
        with drafting(target, manifest) as draft:
            written = (
                write_model(result, base, draft, dtype)
                if base and whole
                else write_adapter(result, base, draft)
            )
            set_template_defaults(draft, result.config.model.template_args)
            card = model_card(
                record,
                whole=whole,
                loader=written.loader,
                notes=written.notes,
                serving=written.served.commands("FOLDER", "BASE") if written.served else (),
                edited=result.edited,
            )
            (draft / "README.md").write_text(card, encoding="utf-8")
    except WorkerError as error:
        raise InputError(str(error)) from None
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"The export to {target} failed: {first_line(error)}") from None
    for note in written.notes:
        events.say(note)
    events.say(f"Exported the {manifest['kind']}, with tokenizer and card: {target}", "strong")
    if written.served:
        source = "BASE" if is_uri(result.config.model.path) else result.config.model.path
        commands = written.served.commands(str(target), source)
        events.say("\n  ".join(["To serve it:", *commands]))
    return {**manifest, "path": str(target)}


def _base(result: Result, *, needed: bool) -> Model | None:
    """None if it is not on this machine, and the adapter is right without a look at it."""
    from trainers.merging.portable import may_be_wrapped

    path, trained = Path(result.config.model.path), result.record.model
    here = os.path.exists(path)  # noqa: PTH110 (never raises)
    absent = path.is_absolute() and not here and str(path) == trained.path
    if needed or not absent or result.config.model.quantize or may_be_wrapped(trained.type or ""):
        return result.open_base()
    events.say(f"{path} is not here, so the adapter's shapes were not checked against it.")
    return None
