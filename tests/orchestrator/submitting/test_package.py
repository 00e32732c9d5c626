import io
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError
from orchestrator.config import yaml_text
from orchestrator.files.atomic import copy_file
from orchestrator.submitting import package
from orchestrator.submitting.package import OUR_PACKAGES
from tests.orchestrator.submitting.files import uploaded, write

ROOT = Path(__file__).parents[3]


def product_files(root):
    files = (f for name in ("orchestrator", "trainers") for f in (root / name).rglob("[!.]*"))
    return {str(f.relative_to(root)) for f in files if f.is_file() and f.suffix != ".pyc"}


def test_it_holds_our_code_and_what_the_config_names_and_nothing_else(ship, monkeypatch):
    monkeypatch.setattr(package, "OUR_PACKAGES", OUR_PACKAGES)
    write(".venv/lib/x.py", "runs/old/metrics.jsonl", ".env", "trainers/__init__.py")
    write(".gitignore", ".rayignore", text="*.jsonl\n")
    folder = ship()
    assert uploaded(folder) == ["train.jsonl"]
    names = {path.name for path in folder.iterdir() if path.suffix != ".dist-info"}
    assert names == {"inputs", "job.yaml", "orchestrator", "trainers"}
    script = (
        "import importlib.metadata as m, orchestrator, trainers.events as t\n"
        "print(orchestrator.__file__, t.__file__, m.distribution('raysft').locate_file('.').resolve())"
    )
    found = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True).split()
    assert [Path(path).is_relative_to(folder) for path in found] == [True] * 3
    assert product_files(folder) == product_files(ROOT)


def test_no_ignore_rule_drops_a_file_of_ours():
    """`runs`, `data`, `checkpoints` and `templates` are names that such rules like."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    command = ["git", "check-ignore", "--no-index", *product_files(ROOT)]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (found.returncode, found.stdout) == (1, "")


def test_a_wheel_holds_every_file_of_ours(tmp_path):
    for name in ("pyproject.toml", "README.md", "LICENSE", *product_files(ROOT)):
        copy_file(ROOT / name, tmp_path / name)
    script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert product_files(ROOT) - set(zipfile.ZipFile(wheel).namelist()) == set()


@given(st.text() | st.sampled_from(["None", "1e-4", "no", "~", "0o7", "\x85", "😀", "a " * 99]))
def test_text_arrives_as_text(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(package, "OUR_PACKAGES", ())
        written = zipfile.ZipFile(io.BytesIO(package.build_package({"a": text}))).read("job.yaml")
    assert yaml_text.typed(yaml_text.parse(written.decode(), "").tree) == {"a": text}


def test_the_limit_is_rays_and_counts_compressed_bytes(ship, monkeypatch):
    from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE

    assert package.MOST_BYTES == DASHBOARD_CLIENT_MAX_SIZE
    monkeypatch.setattr(package, "MOST_BYTES", 2**20)
    write("plain.jsonl", text="a" * 2**22)
    assert "plain.jsonl" in uploaded(ship("data.test=plain.jsonl"))
    Path("noise.jsonl").write_bytes(random.Random(0).randbytes(2**21))
    with pytest.raises(InputError, match=r"(?s)2\.0 MiB  data\.test: \S+noise\.jsonl.*--shared"):
        ship("data.test=noise.jsonl")


def test_a_huge_file_is_refused_unread(ship):
    with Path("huge.jsonl").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(InputError, match=r"64\.0 GiB  data\.train"):
        ship("data.train=huge.jsonl")
