import sys
from importlib.util import find_spec
from pathlib import Path

# `python -m` and Ray's jobs put the working directory first on the path, so a user's own `trainers`
# would be imported in place of ours.
if spec := find_spec("trainers"):
    found = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
    if found.resolve() != (Path(__file__).resolve().parents[1] / "trainers").resolve():
        print(
            f"{found} hides raysft's own `trainers` package. Rename it; or use `raysft submit`, "
            "which uploads only what the config names; or, for `ray job submit`, leave it out with "
            f"a line `/{found.name}` in .rayignore.",
            file=sys.stderr,
        )
        sys.exit(2)

from orchestrator.cli import main

main()
