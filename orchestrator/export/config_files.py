"""The small files beside the weights: tokenizer, template and configs."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orchestrator.files.atomic import write_json
from orchestrator.models.model import GENERATION_FILE, Model

FROM_BASE = ("*processor*config.json", "*.py", "LICENSE*", "NOTICE*")
QUANTIZATION_KEYS = ("quantization_config", "expert_dtype")


def copy_files(source: Path, files: Iterable[Path], folder: Path) -> None:
    """Copies, never links: an export may be edited, and the run must not change with it."""
    for file in filter(Path.is_file, files):
        (target := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target)


def set_template_defaults(folder: Path, arguments: dict[str, Any]) -> None:
    """A server knows nothing of `model.template_args`, so they become the template's defaults."""
    # Jinja reads Python's literals. The line break after each tag is trimmed when it renders.
    lines = "".join(
        f"{{% set {name} = {name} | default({value!r}) %}}\n"
        for name, value in arguments.items()
        if name.isidentifier()
    )
    for file in folder.rglob("*.jinja") if lines else ():
        file.write_bytes(lines.encode() + file.read_bytes())


def write_model_settings(
    folder: Path, base: Path, dtype: str, model: Model, *, untied: bool
) -> None:
    """The base's own JSON, edited: saving it through transformers would respell it for one version."""
    copy_files(base, (file for pattern in FROM_BASE for file in base.glob(pattern)), folder)
    settings = json.loads((base / "config.json").read_text(encoding="utf-8-sig"))
    for part in (settings, settings.get("text_config") or {}):
        for key in QUANTIZATION_KEYS:
            part.pop(key, None)
        if untied:
            part["tie_word_embeddings"] = False
    for part in (settings, *(inner for inner in settings.values() if isinstance(inner, dict))):
        part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, dtype)
    write_json(folder / "config.json", {**settings, "dtype": dtype})
    write_json(folder / GENERATION_FILE, model.generation_settings())
