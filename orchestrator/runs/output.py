"""Where a run is kept, and the folder in which its driver works."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, RunFailed
from orchestrator.runs.lease import Lease
from orchestrator.runs.mirror import Mirror
from trainers.storage.stores import StoreDown, StoreRefused, cache_folder, is_uri

# Ray unpacks a job's working directory below this, on each node, and deletes it after the job.
JOB_FOLDERS = ("runtime_resources", "working_dir_files")


def lasting_output(config: Config) -> Path | str:
    output = config.output
    if isinstance(output, str) or not set(JOB_FOLDERS) <= set(output.parts):
        return output
    chosen = os.environ.get("RAYSFT_OUTPUT") or "~/raysft-runs"
    lasting = chosen.rstrip("/") if is_uri(chosen) else Path(chosen).expanduser().absolute()
    events.warn(
        f"output lies in the job's working directory, which Ray deletes. The run goes to {lasting} instead."
    )
    return lasting


def run_location(config: Config) -> Path | str:
    output = config.output
    return f"{output}/{config.name}" if isinstance(output, str) else output / config.name


def place_of(path: Path, mirror: Mirror | None) -> str:
    """Where the user finds what the driver has at `path`."""
    return f"{mirror.store.uri}/{mirror.name_of(path)}" if mirror else str(path)


@contextmanager
def opened(location: Path | str, patience_minutes: float) -> Iterator[tuple[Path, Mirror | None]]:
    """A folder is itself. A URI is leased and copied here, and the copy's changes go back to it."""
    if isinstance(location, Path):
        yield location, None
        return
    with ExitStack() as stack:
        try:
            stack.callback((lease := Lease(location)).release)
            parent = cache_folder() / "runs" / hashlib.sha256(location.encode()).hexdigest()[:16]
            shutil.rmtree(parent, ignore_errors=True)  # A killed driver's copy.
            parent.mkdir(parents=True, exist_ok=True)
            path = Path(tempfile.mkdtemp(dir=parent), location.rpartition("/")[2])
            path.mkdir()
            mirror = Mirror(location, path, lease, 60 * patience_minutes)
        except (StoreDown, StoreRefused, OSError) as error:
            raise InputError(f"output: {error}") from None

        def by_uri(text: str) -> str:
            return text.replace(str(path), location)

        try:
            with events.reworded(by_uri):
                yield path, mirror
        except (InputError, RunFailed) as error:
            error.args = (by_uri(str(error)),)
            raise
        finally:
            try:
                mirror.close()
            except (StoreDown, StoreRefused, OSError) as error:
                raise RunFailed(
                    f"{error}\nThe newest results are still in {path}. Copy them, or give the same "
                    "command again to go on from what the store has."
                ) from None
            shutil.rmtree(path.parent, ignore_errors=True)
