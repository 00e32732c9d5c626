"""Finds the modules beside a scorer that it imports, without running it."""

import ast
from pathlib import Path

from orchestrator.errors import InputError


def with_imports(scorer: Path) -> list[Path]:
    """Of a package beside it, every module is taken."""
    found = [scorer]
    for file in found:  # It grows meanwhile.
        for name in _imported_names(file):
            package = scorer.parent / name
            modules = [package.with_suffix(".py"), *sorted(package.rglob("*.py"))]
            found += [module for module in modules if module.is_file() and module not in found]
    return found


def _imported_names(file: Path) -> list[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} is not valid Python: {error}.") from None
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return [name.partition(".")[0] for name in names]
