"""The job's working directory, as a zip: raysft's own code, the config, and the files that it names.

Nothing else is taken, so .gitignore, `.venv`, old runs and a user's own `trainers` play no part.
"""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from orchestrator.config.yaml_text import Dumper
from orchestrator.errors import InputError
from orchestrator.submitting.inputs import Upload
from orchestrator.versions import versions
from orchestrator.wording import size_text

CONFIG_FILE = "job.yaml"
OUR_PACKAGES = ("orchestrator", "trainers")
# What Ray's dashboard takes in one request.
MOST_BYTES = 100 * 2**20
# Text rarely shrinks twentyfold, and trying would only delay the refusal.
MOST_BYTES_UNPACKED = 20 * MOST_BYTES
MOST_NAMED = 5


def build_package(config: dict[str, Any], uploads: Sequence[Upload] = ()) -> bytes:
    """The same contents give the same bytes, so a package is uploaded once."""
    if sum(upload.size for upload in uploads) > MOST_BYTES_UNPACKED:
        raise _too_large(uploads)
    files = _our_code() | {name: file for up in uploads for name, file in up.files.items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as package:
        text = yaml.dump(config, Dumper=Dumper, sort_keys=False)
        package.writestr(_entry(CONFIG_FILE), text)
        package.writestr(*_our_version())
        for name, file in files.items():
            if "\\" in name or not name.isprintable():
                raise InputError(f"{file}: Ray cannot unpack a file of this name. Rename it.")
            try:
                with file.open("rb") as source, package.open(_entry(name), "w") as target:
                    while buffer.tell() < MOST_BYTES and (block := source.read(2**20)):
                        target.write(block)
            except OSError as error:
                raise InputError(f"{file}: cannot be read ({error.strerror}).") from None
    if buffer.tell() >= MOST_BYTES:
        raise _too_large(uploads)
    return buffer.getvalue()


def _our_code() -> dict[str, Path]:
    root = Path(__file__).parents[2]
    return {
        name: file
        for package in OUR_PACKAGES
        for file in sorted((root / package).rglob("*"))
        if "/." not in (name := file.relative_to(root).as_posix())
        if file.is_file() and "/__pycache__/" not in name
    }


def _our_version() -> tuple[zipfile.ZipInfo, str]:
    """So that the run's record gives the version that ran, and not the one in the cluster's image."""
    version = versions().get("raysft", "0+unknown")
    text = f"Metadata-Version: 2.1\nName: raysft\nVersion: {version}\n"
    return _entry(f"raysft-{version}.dist-info/METADATA"), text


def _entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.compress_type = zipfile.ZIP_DEFLATED
    entry.external_attr = 0o600 << 16
    return entry


def _too_large(uploads: Sequence[Upload]) -> InputError:
    largest = sorted(uploads, key=lambda upload: -upload.size)[:MOST_NAMED]
    lines = "".join(f"\n  {size_text(up.size):>10}  {up.key}: {up.path}" for up in largest)
    return InputError(
        f"Ray takes at most {size_text(MOST_BYTES)} with a job, compressed, and these files are more:"
        f"{lines}\nPut the largest in a bucket and name it by its s3:// or gs:// URI, or on the "
        "cluster and name its path there. If the cluster mounts the same folder, give --shared FOLDER."
    )
