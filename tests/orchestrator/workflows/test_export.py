import json
import shutil

import yaml
from transformers import AutoTokenizer, GenerationConfig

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


def test_a_setting_that_a_merge_would_pass_over_is_refused(trained, capsys):
    run = trained(noise=0)
    settings = json.loads((file := run.folder / "adapter/adapter_config.json").read_text())
    file.write_text(json.dumps(settings | {"alpha_pattern": {"q_proj": 64}}))
    refused = raysft(capsys, "export", run.folder, "--merge")
    assert refused.status == 2 and "alpha_pattern" in refused.err
