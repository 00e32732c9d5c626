"""From a file or a mapping, and overrides, to a checked config."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.config import yaml_text
from orchestrator.config.data_section import Columns, Source
from orchestrator.config.environment import URL_PASSWORD
from orchestrator.config.keys import (
    SOURCE_KEYS,
    Conflict,
    advice_on,
    assign,
    is_known,
    known_keys,
    lookup,
)
from orchestrator.config.rules import ENGINE_KEYS, settled
from orchestrator.config.schema import INHERITED_KEYS, Config
from orchestrator.config.values import HUB_ID
from orchestrator.errors import InputError
from orchestrator.files.text import read_small_json, read_small_text
from trainers.storage.stores import is_uri

ADAPTER_CONFIG = "adapter_config.json"
URI_KEYS = ("output", "model.path", "model.adapter", *SOURCE_KEYS)
FILE_KEYS = ("output", *SOURCE_KEYS)
TEMPLATE_SUFFIXES = (".jinja", ".j2")
# What pydantic adds to the place of an error.
MARKERS = ("[key]", "[path]", "[source]")
BUCKET_AND_PATH = re.compile(r"[\w.-]+(/[^/\0=]+|/[^/\0?]+)*/?")
# An override of the first unsets the second.
RIVALS = {
    "train.steps": "train.epochs",
    "train.epochs": "train.steps",
    "parallel.workers": "parallel.max_workers",
}
COMMAND_LINE = "override"


def load(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config,
    overrides: Sequence[str] | Mapping[str, Any] = (),
) -> Config:
    origins: dict[str, str] = {}
    if isinstance(source, Config | Mapping):
        tree = _tree_of(source) if isinstance(source, Config) else _plain(source)
        folder, origins[""] = Path.cwd(), "config"
    else:
        path = Path(source)
        document = yaml_text.parse(read_small_text(path), str(path))
        if not isinstance(tree := document.tree, dict):
            raise InputError(
                f"{path}: should hold keys and values, at least model.path and data.train."
            )
        tree.setdefault("name", path.stem)
        folder, origins[""] = path.absolute().parent, str(path)
        origins |= {key: f"{path}:{line}" for key, line in document.lines.items()}
        _refuse_unknown(document.valueless, origins)
    tree.setdefault("output", "runs")
    if tree.get("parallel") == "auto":  # So that an override may add to it.
        tree["parallel"] = {"engine": "auto"}
    _anchor_paths(tree, folder)
    for key, value in parse_overrides(overrides).items():
        if (key, value) == ("parallel", "auto"):
            value = {**_overridden_placement(tree, origins), "engine": "auto"}
        _open_source(tree, key)
        if key.endswith(".path") and key.startswith(SOURCE_KEYS) and is_uri(value):
            assign(tree, key, None)
            key = f"{key.removesuffix('path')}uri"
        assign(tree, key, _anchored(key, value, Path.cwd()))
        origins = {k: origin for k, origin in origins.items() if not k.startswith(f"{key}.")}
        origins[key] = COMMAND_LINE
        if key in RIVALS and value is not None and origins.get(RIVALS[key]) != COMMAND_LINE:
            assign(tree, RIVALS[key], None)
    _name_the_base(tree)
    try:
        return settled(Config.model_validate(tree))
    except ValidationError as error:
        problems = [_explain(details, origins) for details in error.errors()]
        raise InputError("\n".join(dict.fromkeys(problems))) from None
    except Conflict as conflict:
        raise InputError(f"{_origin(conflict.key, origins)}: {conflict.key}: {conflict}") from None


def _tree_of(config: Config) -> dict[str, Any]:
    """Without the defaults that follow from other keys, which an override may change."""
    tree = config.model_dump(mode="json")
    for key in config.unset([*INHERITED_KEYS, "train.lr"]):
        section, _, name = key.partition(".")
        del tree[section][name]
    return tree


def _name_the_base(tree: dict[str, Any]) -> None:
    """From the starting adapter; or, since that may be gone by now, from the run's own."""
    adapter = lookup(tree, "model.adapter")
    if isinstance(adapter, str) and lookup(tree, "model.path") is None:
        own = f"{tree.get('output')}/{tree.get('name', 'run')}/start"
        files = (Path(folder, ADAPTER_CONFIG) for folder in (f"{adapter}/adapter", adapter, own))
        settings = next(map(read_small_json, filter(os.path.isfile, files)), None)
        if isinstance(settings, dict) and (base := settings.get("base_model_name_or_path")):
            assign(tree, "model.path", _anchored("model.path", base, Path.cwd()))


def parse_overrides(overrides: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return _plain(overrides)
    parsed: dict[str, Any] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, _, text = (part.strip() for part in override.partition("="))
        if not text or not all(key.split(".")):
            key = re.sub(r"^(env\.\w*).*", r"\1", key, flags=re.DOTALL)  # The rest may be a secret.
            raise InputError(f"{key!r} is not an override. Write KEY=VALUE, as in train.lr=1e-4.")
        parsed.pop(key, None)  # A repeated key comes after those that were given in between.
        if text.startswith(("[", "{", '"', "'")):
            document = yaml_text.parse(text, key)
            _refuse_unknown([f"{key}.{inner}" for inner in document.valueless], {"": COMMAND_LINE})
            parsed[key] = document.tree
        else:
            parsed[key] = yaml_text.scalar(text)
    return parsed


def _overridden_placement(tree: dict[str, Any], origins: dict[str, str]) -> dict[str, Any]:
    """`parallel=auto` sets the file's section aside, but not `parallel.workers=8` before it."""
    given = {
        key.split(".")[1]
        for key, origin in origins.items()
        if origin == COMMAND_LINE and key.startswith("parallel.")
    }
    return {key: tree["parallel"][key] for key in given.difference(*ENGINE_KEYS.values())}


def _refuse_unknown(valueless: list[str], origins: dict[str, str]) -> None:
    """The schema never meets a key that has no value."""
    for key in valueless:
        if not is_known(key):
            raise InputError(_unknown(key, _origin(key, origins)))


def _unknown(key: str, where: str) -> str:
    if key.startswith(tuple(f"{split}." for split in SOURCE_KEYS)):
        *_, parent, leaf = key.split(".")
        names = (Columns if parent == "columns" else Source).model_fields
        nearest = difflib.get_close_matches(leaf, names, 1, 0)[0]
        return f"{where}: unknown key {key}. Did you mean {nearest}? It takes {', '.join(names)}."
    return f"{where}: unknown key {key}. {advice_on(key)}"


def _open_source(tree: dict[str, Any], key: str) -> None:
    """So that `data.train.rows=100` adds to the one source that is there, and keeps its path."""
    for split in SOURCE_KEYS:
        if key.startswith(f"{split}.") and (entries := lookup(tree, split)):
            if isinstance(entries, list) and len(entries) > 1:
                raise InputError(
                    f"{COMMAND_LINE}: {key}: {split} has several sources. Give the whole list, "
                    f"as in '{split}=[{{path: a.jsonl, rows: 100}}, b.jsonl]'."
                )
            entry = entries[0] if isinstance(entries, list) else entries
            assign(tree, split, entry if isinstance(entry, dict) else {"path": entry})


def _plain(value: Any) -> Any:
    """A copy that can be changed."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _anchor_paths(tree: dict[str, Any], folder: Path) -> None:
    def anchored(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [anchored(key, inner) for inner in value]
        if isinstance(value, dict) and key in SOURCE_KEYS and isinstance(value.get("uri"), str):
            _check_uri(key, value["uri"])
        if isinstance(value, dict) and key in SOURCE_KEYS and "path" in value:
            place = anchored(key, value["path"])
            return value | ({"path": None, **place} if is_uri(value["path"]) else {"path": place})
        if not isinstance(value, str):
            return value
        if "://" in value or "\0" in value:
            _check_uri(key, value)
            return {"uri": value.rstrip("/")} if key in SOURCE_KEYS else value.rstrip("/")
        return os.path.normpath(folder / os.path.expanduser(value))  # noqa: PTH111

    for key in FILE_KEYS:
        if (value := lookup(tree, key)) is not None:
            assign(tree, key, anchored(key, value))
    if isinstance(template := lookup(tree, "model.template"), str):
        local = anchored("model.template", template)
        # Anything else is the name of one of ms-swift's templates.
        if "/" in template or template.endswith(TEMPLATE_SUFFIXES) or os.path.isfile(local):  # noqa: PTH113
            assign(tree, "model.template", local)
    for key in ("model.path", "model.adapter"):
        if isinstance(model := lookup(tree, key), str):
            local = anchored(key, model)
            if key == "model.path" and _is_full_fine_tune(local):
                local += "/model"
            if os.path.isdir(local) or not HUB_ID.fullmatch(model):  # noqa: PTH112
                assign(tree, key, local)
    if isinstance(scorer := lookup(tree, "blind_test.scorer"), str) and ".py:" in scorer:
        assign(tree, "blind_test.scorer", anchored("blind_test.scorer", scorer))
    if isinstance(file := lookup(tree, "parallel.deepspeed"), str):
        content = read_small_json(Path(anchored("parallel.deepspeed", file)))
        assign(tree, "parallel.deepspeed", content)
    if isinstance(space := lookup(tree, "sweep.space"), dict):
        _anchor_swept(space, "", folder)


def _is_full_fine_tune(folder: str) -> bool:
    return all(os.path.exists(f"{folder}/{name}") for name in ("record.json", "model"))  # noqa: PTH110


def _anchor_swept(space: dict[str, Any], prefix: str, folder: Path) -> None:
    for key, values in space.items():
        if isinstance(values, dict):
            _anchor_swept(values, f"{prefix}{key}.", folder)
        elif isinstance(values, list):
            space[key] = [_anchored(f"{prefix}{key}", value, folder) for value in values]


def _anchored(key: str, value: Any, folder: Path) -> Any:
    layer: dict[str, Any] = {}
    assign(layer, key, value)
    _anchor_paths(layer, folder)
    return lookup(layer, key)


def _check_uri(key: str, uri: str) -> None:
    if key not in URI_KEYS:
        raise InputError(f"{key}: should be a local or mounted path.")
    if not (is_uri(uri) and BUCKET_AND_PATH.fullmatch(uri.partition("://")[2])):
        raise InputError(
            f"{key}: should be a path, s3://BUCKET/PATH or gs://BUCKET/PATH. "
            "Credentials and the endpoint come from the environment."
        )


def _origin(key: str, origins: dict[str, str]) -> str:
    if key not in origins and any(k.startswith(f"{key}.") for k in origins):
        return COMMAND_LINE
    while key not in origins:
        key = key.rpartition(".")[0]
    return origins[key]


def _explain(details: ErrorDetails, origins: dict[str, str]) -> str:
    key = ".".join(part for part in details["loc"] if isinstance(part, str) and part not in MARKERS)
    where, kind, given = _origin(key, origins), details["type"], details["input"]
    if kind == "extra_forbidden":
        if key in dict(known_keys()):
            parent, _, leaf = key.partition(".")
            return f"{where}: write {key} nested, as `{parent}: {{{leaf}: ...}}`."
        typed_out = next((k for k in origins if k.startswith(f"{key}.")), key)
        if where == COMMAND_LINE and typed_out != key:
            key = typed_out
        return _unknown(key, where)
    if kind == "missing":
        required = {"model": "model.path", "data": "data.train"}.get(key, key)
        return f"{where}: {required} is required."
    if kind == "path_type":
        return f"{where}: {key} should be a path, not {str(given)[:80]!r}."
    if kind == "model_type" and key.endswith(".columns"):
        return f"{where}: {key} should map our names to yours, as {{prompt: ..., response: ...}}."
    if kind == "model_type":
        example = next(k for k, _ in known_keys() if k.startswith(f"{key.split('.')[0]}."))
        return f"{where}: {key} is a section, with keys such as {example}."
    problem = re.sub(r"^(Input|Value error,|String|List|Tuple) |, unable.*", "", details["msg"])
    whole = isinstance(given, dict) or (key in SOURCE_KEYS and kind == "value_error")
    secret = key.startswith(("env", "blind_test.judge.url")) or URL_PASSWORD.search(str(given))
    shown = "" if secret or whole else f", not {str(given)[:80]!r}"
    return f"{where}: {key} {problem}{shown}."
