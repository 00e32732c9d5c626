"""GGUF through llama.cpp's own converter and server. It needs LLAMA_CPP, and the demo's model in the cache."""

import os
import shutil
from pathlib import Path

import pytest

from orchestrator import RunFailed, load_config
from orchestrator.export import writing
from orchestrator.workflows.export import export_run

DEMO = Path(__file__).parents[3] / "examples/triage/train.yaml"


@pytest.mark.skipif(
    not (os.environ.get("LLAMA_CPP") and shutil.which("llama-server")), reason="llama.cpp is absent"
)
@pytest.mark.slow
def test_the_file_is_checked_in_the_real_server(train_on_gloo, tmp_path, monkeypatch, capsys):
    keys = [f"output={tmp_path}", "data.test=null", "train={steps: 3, global_batch: 2, lr: 1e-3}"]
    run = train_on_gloo(load_config(DEMO, [*keys, "train.eval_every=3", "data.validation.rows=3"]))
    export_run(run.folder, (), gguf="f16")
    assert "Checked against the run" in capsys.readouterr().out

    def spoil(folder, _arguments):
        file = folder / "chat_template.jinja"
        file.write_text(f"the {file.read_text()}")

    monkeypatch.setattr(writing, "set_template_defaults", spoil)
    with pytest.raises(RunFailed, match=r"llama\.cpp makes other tokens"):
        export_run(run.folder, (), gguf="f16")
