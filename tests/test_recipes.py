"""Every file in configs/ runs, on a tiny model of its own architecture and on 2 workers at most."""

from pathlib import Path

import pytest

from orchestrator import InputError, load_config
from orchestrator.tuning.space import Space
from scripts.config_reference import reference
from tests.support import plain
from tests.support.cli import write_config
from tests.support.tiny import chat, read_jsonl, write_jsonl

ROOT = Path(__file__).parents[1]
ARCHITECTURES = {
    "Qwen/Qwen3.5-4B": "qwen3_5",
    "Qwen/Qwen3.6-35B-A3B": "qwen3_5_moe",
    "Qwen/Qwen3-30B-A3B": "qwen3_moe",
    "deepseek-ai/DeepSeek-V4-Flash": "deepseek_v4",
    "deepseek-ai/DeepSeek-R1-Distill-Llama-70B": "llama",
    "meta-llama/Llama-3.1-8B-Instruct": "llama",
}
SIZES = ("workers", "ep", "cp")
ROWS = {
    "train": [chat("disk full", "red fault"), chat("node", "red"), chat("pod", "red queue")],
    "validation": [chat("node lost", "red fault")],
    "test": [chat("slow queue", "red"), chat("token", "red fault")],
}


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_recipe(recipe, tiny_model, tmp_path, train_on_gloo):
    """The recipes' batches take every row in each step, so the rows are few."""
    published = load_config(recipe)
    shrunk = {
        "output": tmp_path,
        "model.path": tiny_model(ARCHITECTURES[published.model.path]),
        **{f"parallel.{key}": min(getattr(published.parallel, key), 2) for key in SIZES},
        "train.steps": 2,
        "train.eval_every": 2,
        "train.lr": 3e-3,
        "blind_test.max_new_tokens": 2,
        **{
            f"data.{split}": write_jsonl(tmp_path / f"{split}.jsonl", rows)
            for split, rows in ROWS.items()
        },
    }
    if published.sweep:  # One of its trials.
        space = Space(published)
        published, shrunk["sweep"] = space.config_of(space.corners[-1]), None
        recipe = write_config(published, tmp_path / recipe.name)
    if published.parallel.engine == "megatron":
        shrunk["parallel"] = {"engine": "megatron", "ep": 2}
    if "v4" in recipe.name and published.parallel.engine == "megatron":
        with pytest.raises(InputError, match="`dev` branch"):
            train_on_gloo(load_config(recipe, shrunk))
        shrunk["parallel"] = {"engine": "fsdp", "workers": 2}
    run = train_on_gloo(load_config(recipe, shrunk))
    assert (run.record["status"], run.record["best"]["step"]) == ("finished", 2)
    plain.assert_delivers_its_best(run)


def test_the_opsroute_recipe_reads_its_gold(shared_data, tiny_model, tmp_path, train_on_gloo):
    files = {
        f"data.{split}": write_jsonl(
            tmp_path / f"{split}.jsonl", read_jsonl(shared_data / "opsroute" / f"{split}.jsonl")[:3]
        )
        for split in ("train", "validation", "test")
    }
    small = {"train.steps": 2, "data.max_length": 2048, "blind_test.max_new_tokens": 2}
    overrides = {"output": tmp_path, "model.path": tiny_model(), **small, **files}
    record = train_on_gloo(load_config(ROOT / "configs/qwen3.5-4b-opsroute.yaml", overrides)).record
    assert not [warning for warning in record["warnings"] if "no training answer" in warning]
    assert {"diagnosis_code.macro_f1", "prohibited_keyword.accuracy"} <= set(
        record["blind_test"]["base"]
    )


def test_the_triage_splits_share_no_phrasing():
    from examples.triage.make_data import FAULTS, FRAMES, rows_of

    for split in FRAMES:
        assert read_jsonl(ROOT / f"examples/triage/{split}.jsonl") == rows_of(split)
    trained = " ".join(row["messages"][1]["content"] for row in rows_of("train"))
    unseen = [
        wording for _, *others in FAULTS.values() for wordings in others for wording in wordings
    ]
    assert not [wording for wording in unseen if wording in trained]


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == reference(), "run `make docs`"
