"""What ModelScope's models and datasets are called on Hugging Face, by an installed ms-swift's tables.

They are read as text, since importing ms-swift would import torch.
"""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

ID = r"""['"]([\w./-]+)['"]"""
TABLES = {
    "model": (("model/models/*.py",), rf"\bModel\(\s*{ID},\s*{ID}"),
    "dataset": (
        ("dataset/dataset/*.py", "dataset/data/dataset_info.json"),
        rf'ms_dataset_id"?[=:] ?{ID}(?:(?!ms_dataset_id)[^{{}}()])*?hf_dataset_id"?[=:] ?{ID}',
    ),
}


def hugging_face_id(name: str, kind: Literal["model", "dataset"]) -> str | None:
    return _table(kind).get(name)


@cache
def _table(kind: str) -> dict[str, str]:
    spec = find_spec("swift")
    if spec is None or spec.origin is None:
        return {}
    patterns, pair = TABLES[kind]
    files = sorted(file for pattern in patterns for file in Path(spec.origin).parent.glob(pattern))
    return dict(found for file in files for found in re.findall(pair, file.read_text("utf-8")))
