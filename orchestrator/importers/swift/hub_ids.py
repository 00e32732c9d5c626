"""What ModelScope's models and datasets are called on Hugging Face, by an installed ms-swift's tables.

They are read as text, since importing ms-swift would import torch.
"""

import ast
import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

ID = r"""['"]([\w./-]+)['"]"""
DATASET_CODE, DATASET_LIST = "dataset/dataset/*.py", "dataset/data/dataset_info.json"
TABLES = {
    "model": (("model/models/*.py",), rf"\bModel\(\s*{ID},\s*{ID}"),
    "dataset": (
        (DATASET_CODE, DATASET_LIST),
        rf'ms_dataset_id"?[=:] ?{ID}(?:(?!ms_dataset_id)[^{{}}()])*?hf_dataset_id"?[=:] ?{ID}',
    ),
}


def hugging_face_id(name: str, kind: Literal["model", "dataset"]) -> str | None:
    return _table(kind).get(name)


def hub_subsets(dataset: str, names: list[str]) -> list[str | None]:
    """The hub's names for subsets as ms-swift calls them. None is a dataset's only or default one."""
    known = _subsets().get(dataset, {})
    if (names == ["all"] and known and "all" not in known) or (not names and len(known) == 1):
        names = [name for name, subset in known.items() if not subset.get("is_weak_subset")]
    found = [known[name].get("subset", "default") if name in known else name for name in names]
    return [None if name == "default" else name for name in found]


@cache
def _table(kind: str) -> dict[str, str]:
    patterns, pair = TABLES[kind]
    return dict(found for text in _texts(*patterns) for found in re.findall(pair, text))


@cache
def _subsets() -> dict[str, dict[str, dict[str, Any]]]:
    """By a dataset's id on either hub, and by the subset's name."""
    entries = [e for text in _texts(DATASET_LIST) for e in json.loads(text)]
    for text in _texts(DATASET_CODE):
        calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
        entries += [_literal(call) for call in calls if ast.unparse(call.func) == "DatasetMeta"]
    table: dict[str, dict[str, dict[str, Any]]] = {}
    for entry in entries:
        subsets = [{"subset": s} if isinstance(s, str) else s for s in entry.get("subsets") or ()]
        named = {s.get("name") or s.get("subset", "default"): s for s in subsets if s is not None}
        table |= {entry[key]: named for key in ("ms_dataset_id", "hf_dataset_id") if key in entry}
    return table


def _literal(node: ast.expr) -> Any:
    """A call gives its arguments, of which an unnamed first is `name`. What is computed is None."""
    if isinstance(node, ast.Call):
        first = {"name": _literal(node.args[0])} if node.args else {}
        return first | {str(keyword.arg): _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List):
        return [_literal(item) for item in node.elts]
    return node.value if isinstance(node, ast.Constant) else None


def _texts(*patterns: str) -> list[str]:
    spec = find_spec("swift")
    if spec is None or spec.origin is None:
        return []
    files = sorted(file for pattern in patterns for file in Path(spec.origin).parent.glob(pattern))
    return [file.read_text("utf-8") for file in files]
