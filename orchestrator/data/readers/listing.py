"""Lists the data files at a path: a file, a folder or a glob."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.data.readers.formats import DATA_SUFFIXES, WORKBOOKS, suffix_of
from orchestrator.data.readers.split_names import splits_named_by
from orchestrator.errors import InputError

DESCRIPTIONS = re.compile(
    r"(dataset_(info|infos|dict)|state)\.json|(readme|licen[cs]e)(\.(md|txt|rst))?", re.I
)
MOST_NAMED = 5


@dataclass(frozen=True)
class Listing:
    root: Path
    pattern: str
    """Empty if the path is one file."""
    files: list[Path]
    """From `root`, in order. Not all need be data."""

    @property
    def data(self) -> list[Path]:
        return [file for file in self.files if is_data(file) or not self.pattern]

    def splits_of(self, file: Path) -> set[str]:
        splits = splits_named_by(file, self.pattern)
        # Each subfolder of a saved DatasetDict is a split, whatever it is called.
        saved = self.root / file.parent.parent
        in_dict = file.parent.name not in self.pattern and (saved / "dataset_dict.json").is_file()
        if not splits and in_dict and (saved / "train").is_dir():
            return {file.parent.name}
        return splits


def list_files(path: Path) -> Listing:
    if path.is_file():
        return Listing(path.parent, "", [Path(path.name)])
    if path.is_dir():
        root, pattern = path, "**/*"
    elif path.exists():
        raise InputError(f"{path} is a pipe or a device. Rows are read twice, so save them first.")
    else:
        # The folders that exist are taken as they are, whatever brackets their names hold.
        root = next(parent for parent in path.parents if parent.is_dir())
        pattern = str(path.relative_to(root))
    matches = map(Path, glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    found = [match for match in matches if (root / match).is_file()]
    if not found and root != path:
        problem = "matches no file" if glob.has_magic(pattern) else "no such file"
        raise InputError(
            f"{path}: {problem}. Relative paths start from the config's folder, and a hub "
            "dataset is written {hub: ID}."
        )
    if not any(map(is_data, found)):
        raise InputError(f"{path} holds no data file ({', '.join(DATA_SUFFIXES)}, or .gz of one).")
    # A data file that is passed over for its leading underscore is listed, so that it is named.
    listed = [match for match in found if not _is_incidental(match) or _is_underscored_data(match)]
    return Listing(root, pattern, in_order(listed))


def is_data(path: Path) -> bool:
    return suffix_of(path) in DATA_SUFFIXES and not _is_incidental(path)


def in_order(paths: Iterable[Path]) -> list[Path]:
    """part-2 before part-10."""
    return sorted(paths, key=lambda p: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(p)), p))


def without_notes(paths: list[Path]) -> list[Path]:
    """A .txt beside other data is a note on it, and a workbook is most often what it was saved from."""
    rows = [path for path in paths if suffix_of(path) != ".txt"]
    return without_workbooks(rows) or rows or paths


def without_workbooks(paths: list[Path]) -> list[Path]:
    return [path for path in paths if suffix_of(path) not in WORKBOOKS]


def some(paths: list[Path]) -> str:
    more = f" and {len(paths) - MOST_NAMED:,} more" if len(paths) > MOST_NAMED else ""
    return ", ".join(map(str, paths[:MOST_NAMED])) + more


def _is_incidental(path: Path) -> bool:
    hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    return hidden or bool(DESCRIPTIONS.fullmatch(path.name))


def _is_underscored_data(path: Path) -> bool:
    return path.name.startswith("_") and is_data(path.with_name(f"x{path.name}"))
