"""What ModelScope's models and datasets are called on Hugging Face, by an installed ms-swift's tables.

They are read as text, since importing ms-swift would import torch.
"""

import ast
import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

MODEL = re.compile(r"""\bModel\(\s*['"]([\w./-]+)['"],\s*['"]([\w./-]+)['"]""")


@cache
def model_ids() -> dict[str, str]:
    return dict(pair for text in _texts("model/models/*.py") for pair in MODEL.findall(text))


def dataset_ids() -> dict[str, str]:
    pairs = ((entry.get("ms_dataset_id"), entry.get("hf_dataset_id")) for entry in _datasets())
    return {theirs: ours for theirs, ours in pairs if theirs and ours}


def hub_subsets(dataset: str, names: list[str]) -> list[str | None]:
    """The hub's names for subsets as ms-swift calls them. None is a dataset's only or default one."""
    known = {}
    for entry in _datasets():
        if dataset in (entry.get("ms_dataset_id"), entry.get("hf_dataset_id")):
            given = [{"subset": s} if isinstance(s, str) else s for s in entry.get("subsets") or ()]
            known = {s.get("name") or s.get("subset", "default"): s for s in given if s is not None}
    if (names == ["all"] and known and "all" not in known) or (not names and len(known) == 1):
        names = [name for name, subset in known.items() if not subset.get("is_weak_subset")]
    found = [known[name].get("subset", "default") if name in known else name for name in names]
    return [None if name == "default" else name for name in found]


@cache
def _datasets() -> list[dict[str, Any]]:
    entries = [e for text in _texts("dataset/data/dataset_info.json") for e in json.loads(text)]
    for text in _texts("dataset/dataset/*.py"):
        calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
        entries += [_literal(call) for call in calls if ast.unparse(call.func) == "DatasetMeta"]
    return entries


def _literal(node: ast.expr) -> Any:
    """A call gives its arguments, of which an unnamed first is `name`. What is computed is None."""
    if isinstance(node, ast.Call):
        first = {"name": _literal(node.args[0])} if node.args else {}
        return first | {str(keyword.arg): _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List):
        return [_literal(item) for item in node.elts]
    return node.value if isinstance(node, ast.Constant) else None


def _texts(pattern: str) -> list[str]:
    spec = find_spec("swift")
    if spec is None or spec.origin is None:
        return []
    return [file.read_text("utf-8") for file in sorted(Path(spec.origin).parent.glob(pattern))]
