"""`raysft train --rehearse`."""

import json
import shutil

import pytest

from orchestrator.workflows.rehearse import rehearse
from tests.support.cli import raysft, write_config
from tests.support.gloo import GlooPool
from tests.support.tiny import chat
from trainers.events import Notice
from trainers.job import TrainJob


def test_a_wide_layout_is_rehearsed_without_weights(make_config, tiny_model, tmp_path, capsys):
    pytest.importorskip("swift")
    large = tiny_model("qwen3_moe", num_hidden_layers=6, num_experts=16)
    folder = shutil.copytree(
        large, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    config = make_config(
        f"model.path={folder}", "parallel={engine: megatron, ep: 16}", "train.global_batch=16"
    )
    result = raysft(capsys, "train", write_config(config, tmp_path / "c.yaml"), "--rehearse")
    assert result.status == 0, result.err
    assert "{engine: megatron, workers: 2, ep: 2}" in result.out
    proved, unproved = result.out.split("Not proved:")
    assert "resuming at step 2" in proved
    assert "NCCL" in unproved
    assert not config.output.exists()


def test_a_rehearsal_scores_unseen_rows_of_any_encoding_and_need_not_learn(make_config, tmp_path):

    class Padding(GlooPool):
        def run(self, job, report, *arguments):
            if isinstance(job, TrainJob):
                report(Notice("Rows are padded.", warning=True))
            return super().run(job, report, *arguments)

    rows = [json.dumps(chat(f"pod {number}", "red")) for number in range(14)]
    (train := tmp_path / "a.jsonl").write_text("\n".join(rows[:12]), "utf-16-be")
    (test := tmp_path / "b.jsonl").write_text("\n".join(rows[8:]), "utf-16-be")
    (scorer := tmp_path / "scorer.py").write_text(
        f"def f(answer, row): print(row['messages'][0]['content'], file=open('{tmp_path}/log', 'a'))"
    )
    data = f"data={{train: {train}, validation: null, test: {test}, encoding: utf-16-be}}"
    found = rehearse(make_config(data, f"blind_test.scorer={scorer}:f", "train.lr=1e-30"), Padding)
    assert any("4 of 6 rows have a prompt" in warning for warning in found["warnings"])
    assert found["warnings"][-1] == "Rows are padded."
    assert set((tmp_path / "log").read_text().splitlines()) == {"pod 12", "pod 13"}
