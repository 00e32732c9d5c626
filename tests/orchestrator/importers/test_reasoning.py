"""An imported job trains the rows that the other tool would, with or without reasoning."""

from importlib.util import find_spec

import pytest

from orchestrator import InputError, inspect_data
from tests.support.tiny import CHATML, chat, make_tokenizer, write_jsonl

THOUGHT = "<think>\nred\n</think>\n\nfull"
SWITCH = (
    "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
SWIFT = "swift sft --model {} --dataset data/chats.jsonl "
FACTORY = "llamafactory-cli train --model_name_or_path {} --dataset chats "


def write_rows(project, answer):
    rows = [chat(f"disk {n}", answer if n % 2 else "full") for n in range(4)]
    write_jsonl(project / "data/chats.jsonl", [{"conversations": r["messages"]} for r in rows])


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(
            SWIFT + "--template qwen3",
            marks=pytest.mark.skipif(not find_spec("swift"), reason="ms-swift is not installed"),
        ),
        SWIFT + "--enable_thinking false --loss_scale ignore_empty_think",
        FACTORY + "--template qwen3",
        FACTORY + "--template qwen3_nothink",
    ],
)
def test_rows_with_and_without_reasoning_are_all_trained(imported, project, tiny_model, command):
    write_rows(project, THOUGHT)
    (model := project / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (model / name).symlink_to(tiny_model("llama") / name)
    make_tokenizer(CHATML + SWITCH).save_pretrained(model)
    data = inspect_data(imported(command.format(model), "run.sh").config)
    assert data["train"]["kept"] + data["validation"]["kept"] == 4


@pytest.mark.parametrize("answer", ["<think>\n\n</think>\n\nfull", "It writes <think>x</think>."])
@pytest.mark.parametrize(
    "command", [SWIFT + "--loss_scale ignore_empty_think", FACTORY + "--template qwen3_nothink"]
)
def test_without_reasoning_thinking_stays_off(imported, project, command, answer):
    write_rows(project, answer)
    config = imported(command.format("acme/base"), "run.sh").config
    assert config.model.template_args == {"enable_thinking": False}


@pytest.mark.parametrize(
    "answer", [THOUGHT, [{"type": "reasoning", "value": "red"}, {"type": "text", "value": "full"}]]
)
def test_reasoning_that_llama_factory_would_remove_is_refused(imported, project, answer):
    write_rows(project, answer)
    with pytest.raises(InputError, match="enable_thinking is false, so LLaMA-Factory removes"):
        imported(FACTORY.format("acme/base") + "--enable_thinking false", "run.sh")
