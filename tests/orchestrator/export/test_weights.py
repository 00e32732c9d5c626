import shutil

from transformers import AutoModelForImageTextToText, GenerationConfig

from tests.support.cli import raysft
from tests.support.shipping import distance, logits
from tests.support.tiny import CHATML, make_model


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


def test_a_turn_ending_that_the_base_does_not_stop_at_is_shipped(trained, capsys, tmp_path):
    (template := tmp_path / "pad.jinja").write_text(CHATML.replace("<|im_end|>", "<pad>"))
    run = trained(f"model.template={template}", "lora=null", noise=0)
    assert raysft(capsys, "export", run.folder).status == 0
    for folder in ("model", "export"):
        assert set(GenerationConfig.from_pretrained(run.folder / folder).eos_token_id) == {0, 2}
