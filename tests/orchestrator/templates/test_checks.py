"""What `train` refuses of a model and its template."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from orchestrator import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.training.inputs import Checker
from tests.support.tiny import CHATML, chat, make_tokenizer, write_jsonl
from trainers.batching.tokens import TokenFile

END_OF_TURN = 2


def checked(config):
    return Checker().check(config, None, RunFolder(config.output / config.name))


def test_rows_that_the_model_has_no_positions_for_are_not_trained(make_config, tmp_path):
    rows = write_jsonl(tmp_path / "r.jsonl", [chat("a", " red" * 5000)])
    with pytest.raises(InputError, match=r"data\.max_length: .* 4,096 positions"):
        checked(make_config(f"data.train={rows}", "data.max_length=8192"))


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("enable_thinkng=false", "Write enable_thinking"),
        ("enable_thinking='false'", "is text"),
        ("enable_thinking=false,", "is text"),
        ("enable_thinking=0", "true or false, not 0"),
    ],
)
def test_an_argument_that_the_template_would_misread_is_refused(
    make_config, tmp_path, argument, cause
):
    (file := tmp_path / "t.jinja").write_text(
        CHATML + "{% if enable_thinking is false %}{% endif %}"
    )
    template = f"model.template={file}"
    with pytest.raises(InputError, match=cause):
        checked(make_config(template, f"model.template_args.{argument}"))
    checked(make_config(template, "model.template_args={enable_thinking: false, other: 0}"))


@pytest.fixture
def base_model(tiny_model, tmp_path):
    """It stops at <pad>, and has no template."""
    folder = shutil.copytree(tiny_model(eos_token_id=0), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    tokenizer = make_tokenizer(None)
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(folder)
    (template := tmp_path / "chatml.jinja").write_text(CHATML)
    return f"model.path={folder}", f"model.template={template}"


def test_an_end_of_turn_that_the_base_does_not_stop_at_is_refused(base_model, make_config):
    with pytest.raises(InputError, match=r"none of the model's own stop.*modules_to_save"):
        checked(make_config(*base_model))
    for remedy in (
        "lora.modules_to_save=[embed_tokens, lm_head]",
        "lora=null",
        "model.check_end_of_turn=false",
    ):
        row = TokenFile(checked(make_config(*base_model, remedy)).data.train.tokens).sequence(0)
        assert row.input_ids[row.labelled][-1] == END_OF_TURN


@pytest.mark.parametrize(
    ("kind", "head", "share_of_neighbour"),
    [("llama", "lm_head", 0), ("qwen3", "model.embed_tokens", 1)],
)
def test_so_is_one_that_the_weights_show_was_never_trained(
    kind, head, share_of_neighbour, tmp_path, tiny_model, make_config
):
    folder = shutil.copytree(tiny_model(kind), tmp_path / "base")
    weights = load_file(tiny_model(kind) / "model.safetensors")
    table = weights[f"{head}.weight"] = weights[f"{head}.weight"].clone()
    table[END_OF_TURN] = table[1] * share_of_neighbour + 1e-4
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"<\|im_end\|> was never trained"):
        checked(make_config(f"model.path={folder}"))
