import json
import shutil

import yaml
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from orchestrator.export.card import model_card
from orchestrator.runs.record import Record
from tests.support.cli import raysft
from tests.support.shipping import distance, logits
from tests.support.tiny import CHATML, make_model


def test_the_adapter_goes_with_its_card_and_the_trained_prompt(
    trained, capsys, tmp_path, data_files
):
    (template := tmp_path / "mood.jinja").write_text("\n{{ mood }}" + CHATML)
    run = trained(
        "lora.rslora=true",
        f"model.template={template}",
        "model.template_args.mood=it's calm",
        f"data.test={data_files['test']}",
        "blind_test.max_new_tokens=2",
        noise=0,
    )
    assert raysft(capsys, "export", run.folder).status == 0
    base, folder = run.record["model"]["path"], run.folder / "export"
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["use_rslora"], config["lora_alpha"]) == (False, 16)
    assert json.loads((run.folder / "adapter" / "adapter_config.json").read_text())["use_rslora"]
    assert distance(logits(base, folder), logits(base, run.folder / "adapter")) < 1e-5

    def prompt(source, **arguments):
        turns = [{"role": "user", "content": "disk"}]
        return AutoTokenizer.from_pretrained(source).apply_chat_template(
            turns, tokenize=False, **arguments
        )

    assert prompt(folder) == prompt(run.folder / "adapter", mood="it's calm")
    assert prompt(folder, mood="red").startswith("\nred<")
    card = (folder / "README.md").read_text()
    assert "--chat-template FOLDER/chat_template.jinja" in card
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "peft"
    assert "| exact_match | 0.0% | 0.0% |" in card and str(tmp_path.parent) not in card

    private = {**run.record, "model": {**run.record["model"], "path": "s3://private/base"}}
    assert "private" not in model_card(
        Record.model_validate(private), whole=True, loader="", notes=[]
    )

    hostile = {**run.record, "name": "<script>[a](b)\n# c"}
    assert r"# \<script\>\[a\](b) \# c" in model_card(
        Record.model_validate(hostile), whole=True, loader="", notes=[]
    )


def test_an_adapter_for_a_multimodal_base_is_named_for_the_whole_model(trained, capsys, tmp_path):
    model = make_model(tmp_path / "base", "qwen3_5_moe")
    run = trained("lora.modules_to_save=model.norm", f"model.path={model}")
    assert raysft(capsys, "export", run.folder).status == 0
    base, folder = run.record["model"]["path"], run.folder / "export"
    expected = logits(base, run.folder / "adapter")
    assert distance(expected, logits(base)) > 0.05
    assert distance(logits(base, folder, AutoModelForImageTextToText), expected) < 1e-4
    assert (
        "Qwen3_5MoeForConditionalGeneration.from_pretrained" in (folder / "README.md").read_text()
    )
    assert "--chat-template" not in (folder / "README.md").read_text()
    shutil.rmtree(model)
    assert "add model.path=FOLDER" in raysft(capsys, "export", run.folder).err


def test_only_an_untouched_export_is_overwritten(trained, capsys, tmp_path):
    run, target = trained(), tmp_path / "ship"

    def export(*arguments):
        return raysft(capsys, "export", run.folder, "--to", target, *arguments)

    assert export().status == 0
    assert export("--merge").status == 0
    assert not (target / "adapter_config.json").exists() and not list(target.glob(".*"))
    assert json.loads((target / "generation_config.json").read_text())["eos_token_id"] == [2]
    (target / "README.md").write_text("my own words")
    refused = export("--merge")
    assert refused.status == 2 and "holds README.md" in refused.err
    assert (target / "README.md").read_text() == "my own words"
    too_long = tmp_path / ("x" * 300)
    for taken in (run.record["model"]["path"], run.folder, run.folder / "record.json", too_long):
        assert raysft(capsys, "export", run.folder, "--merge", "--to", taken).status == 2
    assert "Add --merge" in raysft(capsys, "export", run.folder, "model.dtype=float16").err


def test_a_moved_base_is_named_and_another_is_refused(trained, capsys, tmp_path, tiny_model):
    run = trained(f"model.path={make_model(tmp_path / 'base', 'llama')}")
    moved = shutil.move(tmp_path / "base", tmp_path / "moved")

    def export(*arguments):
        return raysft(capsys, "export", run.folder, *arguments)

    assert "add model.path=FOLDER" in export("--merge").err
    assert "is not the base" in export("--merge", f"model.path={tiny_model('mistral')}").err
    assert export("--merge", f"model.path={moved}").status == 0
    alone = export()
    assert alone.status == 0 and "were not checked" in alone.out
    assert GenerationConfig.from_pretrained(run.folder / "export").eos_token_id == [2]
    assert "is not a run" in raysft(capsys, "export", tmp_path).err


def test_no_export_lands_on_what_a_run_needs(trained, capsys, tmp_path):
    first = trained("name=a", noise=0)
    assert raysft(capsys, "export", first.folder, "--merge").status == 0
    merged = first.folder / "merged"
    (alias := tmp_path / "alias").symlink_to(merged)
    (links := tmp_path / "links").mkdir()
    for file in merged.iterdir():
        (links / file.name).symlink_to(file)
    second = trained("name=b", f"model.path={links}", noise=0)
    before = {file: file.read_bytes() for file in merged.iterdir()}

    def refusal(run, *arguments):
        result = raysft(capsys, "export", run.folder, *arguments)
        assert result.status == 2
        return result.err

    for target in (merged, alias, links, links / "inner", first.folder):
        assert "model.path" in refusal(second, "--to", target)
        assert "model.path" in refusal(second, "--merge", "--to", target)
    assert f"model.path of {second.folder}" in refusal(first, "--merge", "model.dtype=float16")
    for inner in ("adapter/new", "checkpoints/step-000009", "tokens/new", "model"):
        assert "that run needs" in refusal(second, "--to", second.folder / inner)
        assert "that run needs" in refusal(second, "--to", first.folder / inner)
    assert "holds the run itself" in refusal(second, "--to", tmp_path)
    (second.folder / "merged").symlink_to(merged)
    assert "model.path" in refusal(second, "--merge")
    assert {file: file.read_bytes() for file in merged.iterdir()} == before
    assert raysft(capsys, "export", second.folder).status == 0


def test_a_base_that_has_moved_is_known_by_its_weights(trained, capsys, tmp_path):
    first = trained("name=a", noise=0)
    assert raysft(capsys, "export", first.folder, "--merge", "--to", tmp_path / "m").status == 0
    second = trained("name=b", f"model.path={tmp_path / 'm'}", noise=0)
    moved = (tmp_path / "m").rename(tmp_path / "moved")
    for run in (second, first):
        refused = raysft(capsys, "export", run.folder, "--to", moved)
        assert refused.status == 2 and f"holds the base of {second.folder}" in refused.err
    for _ in range(2):  # Its own merged model is no base.
        again = raysft(capsys, "export", second.folder, "--merge", f"model.path={moved}")
        assert again.status == 0


def test_a_setting_that_a_merge_would_pass_over_is_refused(trained, capsys):
    run = trained(noise=0)
    settings = json.loads((file := run.folder / "adapter/adapter_config.json").read_text())
    file.write_text(json.dumps(settings | {"alpha_pattern": {"q_proj": 64}}))
    refused = raysft(capsys, "export", run.folder, "--merge")
    assert refused.status == 2 and "alpha_pattern" in refused.err


def test_no_folder_of_an_earlier_export_is_left(trained, capsys, tmp_path):
    run = trained(noise=0)
    (extra := run.folder / "adapter/additional_chat_templates").mkdir()
    (extra / "tool_use.jinja").write_text(CHATML)
    assert raysft(capsys, "export", run.folder).status == 0
    shutil.rmtree(extra)
    assert raysft(capsys, "export", run.folder).status == 0
    assert not (run.folder / "export" / extra.name).exists()


def test_a_turn_ending_that_the_base_does_not_stop_at_is_shipped(trained, capsys, tmp_path):
    (template := tmp_path / "pad.jinja").write_text(CHATML.replace("<|im_end|>", "<pad>"))
    run = trained(f"model.template={template}", "lora=null", noise=0)
    assert raysft(capsys, "export", run.folder).status == 0
    for folder in ("model", "export"):
        assert set(GenerationConfig.from_pretrained(run.folder / folder).eos_token_id) == {0, 2}
