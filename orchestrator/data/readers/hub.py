"""Downloads a hub dataset's files, to be read like any others. No code of the dataset's is run."""

from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, constants, errors, hf_hub_download

from orchestrator import events
from orchestrator.config.data_section import Source
from orchestrator.data import cache
from orchestrator.data.layout import Layout
from orchestrator.data.readers.formats import read_records
from orchestrator.data.readers.listing import in_order, is_data, some, without_notes
from orchestrator.data.readers.split_names import HELD_OUT, SPLIT_WORDS, files_for, splits_named_by
from orchestrator.errors import InputError, first_line
from orchestrator.files import findings

TIMEOUT_SECONDS = 20
GATED = "is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN"
Files = dict[Path, set[str]]
"""Each with the splits that its name gives it to, beside the one that it is listed under."""


class Repository(NamedTuple):
    commit: str | None
    files: list[str]
    configs: list[dict[str, Any]]
    """Its subsets, as its card has them."""


def hub_paths(source: Source, split: str, *, whole: bool = False) -> list[Path]:
    """With `rows`, only as many files as hold them. `whole` keeps those of another split."""
    assert source.hub is not None
    repository, offline = _repository(source)
    named = _split_files(repository, source, split)
    # A card's pattern, such as `data/*`, may take in the files of every split.
    chosen = files_for("train", named) if split == "train" and not whole else list(named)
    if left_out := in_order(named.keys() - chosen):
        problem = f"files of another split in {source.hub}: {some(left_out)}"
        if not chosen:
            raise InputError(f"there are only {problem}. Download them, and name them in `path`.")
        events.warn(f"data.{split}: left out, as {problem}.")
    paths, left = [], source.rows
    for name in chosen:
        paths.append(_downloaded(source.hub, name, repository.commit, offline))
        if left is not None:
            records = read_records(paths[-1], Layout.of(source), encoding=source.encoding)
            left -= sum(1 for _ in islice(records, left))
            if not left:
                break
    return paths


def _downloaded(hub: str, name: Path, commit: str | None, offline: bool) -> Path:
    download = partial(hf_hub_download, hub, str(name), repo_type="dataset", revision=commit)
    try:
        with suppress(errors.LocalEntryNotFoundError):
            return Path(download(local_files_only=True))
        if not offline:
            events.say(f"Downloading {name} of {hub} ...")
        return Path(download(local_files_only=offline))
    except errors.GatedRepoError:
        raise InputError(f"{hub} {GATED}.") from None
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise InputError(
            f"{name} of {hub} could not be downloaded ({first_line(error)})."
        ) from None


def _repository(source: Source) -> tuple[Repository, bool]:
    """And whether it is known only from an earlier visit."""
    key = cache.key_of(constants.ENDPOINT, source.hub, source.revision)
    try:
        info = HfApi().dataset_info(
            str(source.hub), revision=source.revision, timeout=TIMEOUT_SECONDS
        )
    except errors.GatedRepoError:
        problem = GATED
    except errors.RevisionNotFoundError:
        problem = f"has no revision {source.revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is no dataset on the hub. Check the name; for a private one set HF_TOKEN"
    except Exception as error:  # As above.
        if (earlier := findings.recall(key)) is not None:
            events.warn(f"The hub cannot be reached; using the cached copy of {source.hub}.")
            return Repository(**earlier), True
        problem = f"could not be downloaded ({first_line(error)}). Check the name and the network"
    else:
        configs = (info.card_data.get("configs") if info.card_data else None) or []
        found = Repository(info.sha, [file.rfilename for file in info.siblings or ()], configs)
        findings.remember(key, found._asdict())
        return found, False
    raise InputError(f"{source.hub} {problem}.")


def _split_files(repository: Repository, source: Source, split: str) -> Files:
    files = in_order([path for path in map(Path, repository.files) if is_data(path)])
    try:
        splits = _splits(_subset(repository.configs, source), files)
    except (TypeError, KeyError, AttributeError):
        raise InputError(
            f"the subsets in the card of {source.hub} cannot be read. Download its files, and "
            "name them in `path`."
        ) from None
    if not splits:
        raise InputError(
            f"{source.hub} holds no data file that raysft reads, and loading scripts are never "
            "run. Try `revision: refs/convert/parquet`."
        )
    usual = SPLIT_WORDS.get(split, SPLIT_WORDS["test"]) + SPLIT_WORDS[HELD_OUT] * (split != "train")
    for name in [source.split] if source.split else usual:
        if name in splits:
            return splits[name]
    raise InputError(
        f"{source.hub} has no split {source.split or split}. Set `split` to one of "
        f"{', '.join(splits)}; `rows` or `sample` takes a part of it."
    )


def _subset(configs: list[dict[str, Any]], source: Source) -> dict[str, Any]:
    if not configs:  # Then a subset is a folder.
        return {"data_dir": source.subset}
    by_name = {str(config["config_name"]): config for config in configs}
    marked = [name for name, config in by_name.items() if config.get("default")]
    name = source.subset or next(iter(marked or (by_name if len(by_name) == 1 else ())), "default")
    if name not in by_name:
        raise InputError(f"{source.hub} needs `subset`, one of {', '.join(list(by_name)[:30])}.")
    return by_name[name]


def _splits(subset: dict[str, Any], files: list[Path]) -> dict[str, Files]:
    folder = Path(subset.get("data_dir") or "")
    files = [file for file in files if file.is_relative_to(folder)]
    if not (declared := subset.get("data_files")):
        return _splits_by_name(without_notes(files), folder)
    if isinstance(declared, dict):
        declared = [{"split": split, "path": paths} for split, paths in declared.items()]
    if isinstance(declared, str) or isinstance(declared[0], str):
        declared = [{"split": "train", "path": declared}]
    splits = {}
    for entry in declared:
        patterns = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
        own = splits_named_by(Path(name := str(entry["split"])))
        matched = {
            file: splits_named_by(file.relative_to(folder), pattern) - own
            for pattern in patterns
            for file in files
            if _matches(file.parts, (folder / pattern).parts)
        }
        if matched:
            splits[name] = matched
    return splits


def _splits_by_name(files: list[Path], folder: Path) -> dict[str, Files]:
    splits: dict[str, Files] = {}
    named = {file: splits_named_by(file.relative_to(folder)) for file in files}
    for file in files:
        stem, sharded, _ = file.name.partition("-of-")
        if sharded and file.parent.name == "data" and (name := stem.rpartition("-")[0]):
            splits.setdefault(name, {})[file] = set()
            del named[file]
    for split in ("train", "validation", "test"):
        taken = files_for(split, named)
        # As on the hub, a file with a plain name counts only where none is named for training.
        own = [file for file in taken if named[file]]
        if split == "train" and not splits:
            own = own or taken
        for file in own:
            splits.setdefault(split, {})[file] = set()
    return splits


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        rest = pattern[1:]
        return not rest or any(_matches(parts[skip:], rest) for skip in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
