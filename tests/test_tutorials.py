"""The tutorials, followed as a reader would.

A block that begins with `# NAME.yaml` or `# NAME.sh` is a file to save. `sh` blocks are run, and a `text`
block is part of what the one before prints. `bash` blocks need a GPU, a cloud or an install.
"""

import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from typer.main import get_command

from orchestrator.cli import app
from orchestrator.cli.help import EXAMPLES
from tests.support.cli import raysft
from tests.support.tiny import read_jsonl, write_jsonl
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = [f"tutorials/from-{peer}" for peer in ("axolotl", "llama-factory", "ms-swift")]
PAGES, CLUSTER = ["tutorials/first-model", *PEERS, "how-to"], "tutorials/first-cluster"
NEED_A_CLUSTER = {"submit", "doctor", "netbench"}


def steps_of(pages, model=MODEL):
    """Saves the files, and gives each block's commands with the lines that they should print."""
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages).replace(
        MODEL, str(model)
    )
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)
    for (kind, body), (next_kind, shown) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if name := re.match(r"# (\S+\.(yaml|sh))\n", body):
            Path(name[1]).write_text(body)
        elif kind == "sh":
            yield body.splitlines(), shown.splitlines() * (next_kind == "text")


@pytest.fixture(autouse=True)
def _in_a_clone(tmp_path, monkeypatch):
    for name in ("examples", "cluster"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "tutorial").mkdir()
    monkeypatch.chdir(tmp_path / "tutorial")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def test_their_commands_and_those_of_the_help_work_on_a_tiny_model(tiny_model, capsys, monkeypatch):
    def run(line):
        if not (found := re.fullmatch(r"(?:echo '(.*)' \| )?raysft (.*?)(?: > (\S+))?", line)):
            return subprocess.run(line, shell=True, check=True)
        monkeypatch.setattr(sys, "stdin", io.StringIO(found[1] or ""))
        result = raysft(capsys, *shlex.split(found[2], comments=True))
        assert result.status == 0, (line, result.err)
        return found[3] and Path(found[3]).write_text(result.out)

    for commands, _ in steps_of(PAGES, tiny_model()):
        for line in commands:
            run(line)
            if "make_data" in line:
                rows = read_jsonl(data := Path("notices.jsonl"))
                write_jsonl(data, rows[:30])
                write_jsonl(Path("test.jsonl"), rows[-2:])

    commands = get_command(app).commands
    assert EXAMPLES.keys() == commands.keys()
    for name, line in EXAMPLES.items():
        shown = raysft(capsys, name, "--help").out
        assert line in " ".join(shown.split()) and "<bool>" not in shown
        if name in {"sweep", *NEED_A_CLUSTER}:
            commands[name].make_context(name, shlex.split(line)[2:])
        else:
            run(line)


def without_figures(text):
    """Times, sizes and the last digits differ between machines."""
    return re.sub(r"[-+]?\d[\d.,]*", "0", " ".join(text.replace(str(Path.cwd()), "...").split()))


@pytest.mark.slow
def test_the_output_that_they_show_is_real(tmp_path):
    env = os.environ | {"COLUMNS": "110", "HF_HUB_OFFLINE": "0"}
    del env["OMP_NUM_THREADS"], env["TRANSFORMERS_VERBOSITY"]
    with ExitStack() as stack:
        for commands, shown in steps_of([*PAGES, CLUSTER]):
            printed = ""
            for line in commands:
                if line.endswith("&"):
                    env |= stack.enter_context(cluster(line.removesuffix("&"), env, tmp_path))
                    continue
                ended = subprocess.run(
                    line,
                    shell=True,
                    env=env,
                    text=True,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                )
                print(f"$ {line}\n{ended.stdout}")
                assert ended.returncode == 0
                printed += ended.stdout
            for part in re.split(r"\n|\.\.\.", "\n".join(shown)):
                assert without_figures(part) in without_figures(printed)


@contextmanager
def cluster(command, env, home):
    """Gives the variables that it prints."""
    with (log := home / "cluster.log").open("w") as file:
        kept = {"RAYSFT_OUTPUT": str(home / "kept")}
        process = subprocess.Popen(shlex.split(command), env=env | kept, stdout=file)
    try:
        yield wait_for(lambda: dict(re.findall(r"(RAY_\w+)=(\S+)", log.read_text())))
    finally:
        process.terminate()
        process.wait()
