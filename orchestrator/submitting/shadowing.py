"""Notices a `trainers` of the user's that Python would import in place of ours."""

from importlib.util import find_spec
from pathlib import Path

from orchestrator.errors import InputError


def refuse_shadowed_trainers() -> None:
    """`python -m` and Ray's jobs put the working directory first on the path. Imports nothing."""
    ours = Path(__file__).resolve().parents[2] / "trainers"
    spec = find_spec("trainers")
    if spec is None:
        return
    found = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
    if found.resolve() != ours.resolve():
        raise InputError(
            f"{found} hides raysft's own `trainers` package. Rename it; or use `raysft submit`, "
            "which uploads only what the config names; or, for `ray job submit`, leave it out with "
            f"a line `/{found.name}` in .rayignore."
        )
