import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import trainers
from orchestrator.diagnosis import worker_imports
from orchestrator.diagnosis.worker_imports import FEATURES, check_imports, run_statements


def test_each_failure_has_its_innermost_cause_and_the_rest_still_run():
    wrapped = "raise ImportError('Could not import module') from OSError('undefined symbol: x')"
    statements = ["import json", wrapped, "import sys; sys.exit('no GPU')", "import absent_one"]
    assert run_statements(statements, 600) == {
        wrapped: "OSError: undefined symbol: x",
        statements[2]: "SystemExit: no GPU",
        statements[3]: "ModuleNotFoundError: No module named 'absent_one'",
    }


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("os.kill(os.getpid(), 11)", "(Segmentation fault)"), ("os._exit(0)", "(exit status 0)")],
)
def test_an_import_that_ends_its_process_is_named(ending, cause):
    statement = f"import os; os.write(2, b'last words'); {ending}"
    assert run_statements(["import json", statement, "import absent_one"], 600) == {
        statement: f"it ended the process {cause}, after writing: last words"
    }


def test_an_import_that_hangs_is_ended_with_what_it_started(tmp_path):
    statement = (
        "import pathlib, subprocess; child = subprocess.Popen(['sleep', '600']); "
        f"pathlib.Path({str(tmp_path / 'pid')!r}).write_text(str(child.pid)); child.wait()"
    )
    assert run_statements([statement], 3) == {statement: "it did not end within 3 s"}
    if psutil.pid_exists(pid := int((tmp_path / "pid").read_text())):
        child = psutil.Process(pid)
        assert child.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([child], 60)[1]


@pytest.mark.parametrize("broken", [False, True])
def test_it_runs_alone_where_raysft_is_not_installed(tmp_path, broken):
    """On stand-ins for the libraries, each of which has every name."""
    script = shutil.copy(worker_imports.__file__, tmp_path)
    for statement in FEATURES["train"].libraries + FEATURES["deepspeed"].libraries:
        for module in re.findall(r"[\w.]+", statement.partition(" import ")[0])[1:]:
            for depth in range(len(parts := module.split("."))):
                (folder := tmp_path.joinpath(*parts[: depth + 1])).mkdir(exist_ok=True)
                (folder / "__init__.py").write_text("def __getattr__(name): return None")
    if broken:
        (tmp_path / "peft/__init__.py").write_text("raise OSError('undefined symbol: cublasLt')")
    command = [sys.executable, "-S", "-E", script, "train", "deepspeed"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    word = "FAILS" if broken else "imports"
    assert (done.returncode, done.stdout) == (broken, f"train: {word}\ndeepspeed: {word}\n")
    assert done.stderr.count("OSError: undefined symbol: cublasLt") == broken


def test_the_list_has_every_library_that_the_trainers_import():
    imported = set()
    for path in Path(trainers.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    listed = re.findall(r"\w+", " ".join(s for f in FEATURES.values() for s in f.libraries))
    assert imported - sys.stdlib_module_names - set(listed) == set()


def test_raysfts_own_names_in_the_list_are_where_it_says():
    """They are strings, which a move leaves behind. Importing them all is the slow test below."""
    root, checked = Path(trainers.__file__).parents[1], 0
    statements = "\n".join(s for f in FEATURES.values() for s in f.libraries + f.own)
    for node in ast.walk(ast.parse(statements)):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            module = getattr(node, "module", alias.name)
            if module.startswith(("trainers", "orchestrator")):
                source = (root / f"{module.replace('.', '/')}.py").read_text()
                assert module == alias.name or f"def {alias.name}(" in source
                checked += 1
    assert checked > 5


@pytest.mark.slow
def test_what_runs_on_cpus_imports_here():
    installed = list(filter(worker_imports.is_installed, worker_imports.ON_CPUS))
    assert "train" in installed and check_imports(installed, "qwen3_5") == []
