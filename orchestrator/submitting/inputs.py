"""Finds the files of this machine that a config names, and rewrites it to name their copies."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config import yaml_text
from orchestrator.config.data_section import Source
from orchestrator.config.environment import is_harmless, swept_secrets
from orchestrator.config.keys import SOURCE_KEYS
from orchestrator.config.loading import TEMPLATE_SUFFIXES, parse_overrides
from orchestrator.config.schema import Config
from orchestrator.data.layout import Layout
from orchestrator.data.readers.formats import read_records
from orchestrator.data.readers.sources import is_row, source_paths
from orchestrator.errors import InputError
from orchestrator.files.text import read_small_text
from orchestrator.submitting.model_files import adapter_files, model_files
from orchestrator.submitting.python_files import with_imports

PATH_KEYS = (
    *SOURCE_KEYS,
    "model.path",
    "model.adapter",
    "model.template",
    "blind_test.scorer",
    "parallel.deepspeed",
)
# Inside the job's working directory, so the driver moves it to the cluster's lasting place.
DEFAULT_OUTPUT = "runs"


@dataclass(frozen=True)
class Upload:
    key: str
    path: Path
    files: dict[str, Path]
    """By their names in the package."""

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files.values())


@dataclass
class Inputs:
    config: dict[str, Any] = field(default_factory=dict)
    """As the cluster will read it."""
    uploads: list[Upload] = field(default_factory=list)
    on_cluster: list[tuple[str, str]] = field(default_factory=list)
    """Keys with the paths that are left for the cluster to find."""


def rooted_paths(file: Path, overrides: Sequence[str]) -> dict[str, str]:
    """What the user began with / or ~, by what loading made of it. Only these can be the cluster's."""
    written = [yaml_text.parse(read_small_text(file), str(file)).tree, parse_overrides(overrides)]
    return {
        os.path.normpath(os.path.expanduser(text)): str(text)  # noqa: PTH111
        for text in _texts(written)
        if text.startswith(("/", "~")) and "\0" not in text
    }


def cluster_output(config: Config, rooted: dict[str, str]) -> str:
    output = str(config.output)
    return output if "://" in output else rooted.get(output, DEFAULT_OUTPUT)


def gather_inputs(
    config: Config, rooted: dict[str, str], shared: Sequence[Path], send_env: Sequence[str] = ()
) -> Inputs:
    """`shared` are folders that the cluster mounts too; `send_env`, secrets that may be sent."""
    tree = config.model_dump(mode="json", exclude_unset=True)
    tree["env"] = _sendable_env(config, send_env)
    if config.model.adapter and config.model.path.startswith("/"):  # The adapter may have named it.
        rooted = {config.model.path: config.model.path} | rooted
    gatherer = _Gatherer(config, rooted, shared)
    gatherer.inputs.config = {
        **{key: gatherer.rewritten(key, value) for key, value in tree.items()},
        "name": config.name,
        "output": cluster_output(config, rooted),
    }
    return gatherer.inputs


def _sendable_env(config: Config, send_env: Sequence[str]) -> dict[str, str]:
    """Ray keeps an upload on the head, and unpacks it on every node."""
    if not set(send_env) <= config.env.keys():
        raise InputError("--send-env takes only the name of a variable that the config's env sets.")
    if config.sweep and (swept := swept_secrets(config.sweep.space or {})):
        raise InputError(f"sweep.space: {swept[0]} may hold a secret. Remove it there.")
    sent = {n: value for n, value in config.env.items() if n in send_env or is_harmless(n, value)}
    for name in sorted(config.env.keys() - sent.keys()):
        events.warn(
            f"env.{name} may be a secret, and is not sent; the workers use their nodes' own {name}. "
            f"To put it in the upload, give --send-env {name}."
        )
    return sent


class _Gatherer:
    def __init__(self, config: Config, rooted: dict[str, str], shared: Sequence[Path]) -> None:
        self.inputs = Inputs()
        self._config, self._rooted = config, rooted
        self._shared = [Path(os.path.abspath(folder)) for folder in shared]  # noqa: PTH100
        self._places: dict[tuple[Path, ...], str] = {}

    def rewritten(self, key: str, value: Any, beside: dict[str, Any] | None = None) -> Any:
        """`beside` is the section or the source that holds the value."""
        if isinstance(value, list):
            return [self.rewritten(key, inner) for inner in value]
        if isinstance(value, dict):
            return {n: self.rewritten(f"{key}.{n}", inner, value) for n, inner in value.items()}
        kind = key.removeprefix("sweep.space.")
        options = {}
        if kind.endswith(".path") and kind.removesuffix(".path") in SOURCE_KEYS:
            kind = kind.removesuffix(".path")
            options = {name: (beside or {}).get(name) for name in ("format", "columns", "encoding")}
        if kind not in PATH_KEYS or not isinstance(value, str) or "://" in value:
            return value
        text, function = value, ""
        if kind == "blind_test.scorer":
            text, _, function = value.rpartition(":")
        if not _names_a_path(kind, text):
            return value
        path = Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111
        ending = f":{function}" if function else ""
        if any(path.is_relative_to(folder) for folder in self._shared):
            self.inputs.on_cluster.append((key, str(path)))
            return f"{path}{ending}"
        if not _is_here(path) and (written := self._rooted.get(f"{path}{ending}")):
            self.inputs.on_cluster.append((key, written))
            return written
        return self._uploaded(key, kind, path, options) + ending

    def _uploaded(self, key: str, kind: str, path: Path, options: dict[str, Any]) -> str:
        try:
            files = self._files(kind, path, options)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
        except OSError as error:
            raise InputError(f"{key}: {path} cannot be read ({error.strerror}).") from None
        # Two splits take different files from one folder.
        if (chosen := (path, *files)) not in self._places:
            # Of a glob, the folders that exist are dropped and the pattern is kept.
            root = next(parent for parent in path.parents if parent.is_dir())
            place = f"inputs/{len(self._places) + 1}"
            names = {f"{place}/{file.relative_to(root).as_posix()}": file for file in files}
            self.inputs.uploads.append(Upload(key, path, names))
            self._places[chosen] = f"{place}/{path.relative_to(root).as_posix()}"
        return self._places[chosen]

    def _files(self, kind: str, path: Path, options: dict[str, Any]) -> list[Path]:
        if kind in SOURCE_KEYS:
            return self._data_files(kind, Source(path=path, **options))
        if kind == "model.path":
            return model_files(path, own_code=self._config.model.trust_remote_code)
        if kind == "model.adapter":
            return adapter_files(path)
        if not path.is_file():
            raise InputError(f"{path}: no such file. A path on the cluster starts with /.")
        return with_imports(path) if kind == "blind_test.scorer" else [path]

    def _data_files(self, kind: str, given: Source) -> list[Path]:
        data = self._config.data
        entries = [attrgetter(key)(self._config) or () for key in SOURCE_KEYS if key != kind]
        source, *others = data.with_defaults([given, *chain.from_iterable(entries)])
        files = source_paths(source, kind.rpartition(".")[2], others)
        if files != [source.path]:
            for file in files:
                _check_rows(file, source)
        return files


def _check_rows(file: Path, source: Source) -> None:
    """A folder may hold a table of passwords too, on which the job would only fail."""
    layout, empty = Layout.of(source), True
    for record in read_records(file, layout, encoding=source.encoding):
        if is_row(record, layout):
            return
        empty = False
    if not empty:
        raise InputError(
            f"{file} holds no row with a prompt, an answer or a text, so it is not sent. "
            "Move it away, name the data files themselves, or name its fields in data.columns."
        )


def _names_a_path(kind: str, text: str) -> bool:
    """Rather than a hub id, one of ms-swift's templates, or a module."""
    if kind in ("model.path", "model.adapter"):
        return text.startswith(("/", "~", ".")) or os.path.isdir(text)  # noqa: PTH112
    if kind == "model.template":
        return "/" in text or text.endswith(TEMPLATE_SUFFIXES) or os.path.isfile(text)  # noqa: PTH113
    return kind != "blind_test.scorer" or text.endswith(".py")


def _is_here(path: Path) -> bool:
    """The os.path functions answer False where this user may not look."""
    root = next(parent for parent in (path, *path.parents) if os.path.isdir(parent))  # noqa: PTH112
    return os.path.exists(path) or any(  # noqa: PTH110
        glob.iglob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    )


def _texts(tree: Any) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    elif isinstance(tree, dict | list):
        for inner in tree.values() if isinstance(tree, dict) else tree:
            yield from _texts(inner)
