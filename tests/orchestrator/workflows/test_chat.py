import io
import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from orchestrator.wording import printable
from tests.support.cli import raysft
from tests.support.shipping import stock_model
from tests.support.tiny import chat, uneven_rows, write_jsonl

TOKENS = 6


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def talk(capsys, monkeypatch):
    def run(folder, typed, *arguments, stdin=io.StringIO):
        monkeypatch.setattr("sys.stdin", stdin(typed))
        return raysft(capsys, "chat", folder, "--max-new-tokens", TOKENS, *arguments)

    return run


def stock_answer(run, messages, *, tuned=True):
    base, full = run.record["model"]["path"], run.record["config"]["lora"] is None
    sources = [run.folder / "model"] if full else [base, run.folder / "adapter"]
    tokenizer = AutoTokenizer.from_pretrained(base)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model = stock_model(*sources) if tuned else stock_model(base)
    tokens = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)[0].tolist()
    return tokenizer.decode([t for t in tokens[prompt["input_ids"].shape[1] :] if t != 2])


@pytest.mark.parametrize(
    ("kind", "setting"), [("qwen3_moe", "lora.modules_to_save=lm_head"), ("llama", "lora=null")]
)
def test_piped_lines_are_answered_as_stock_models_answer_them(trained, talk, kind, setting):
    run = trained(setting, kind=kind)
    row = chat("red", "green", "pod\nlost")
    result = talk(run.folder, f"\ufeffdisk full\r\n\n{json.dumps(row)}\n", "--base")
    name, expected = "model" if setting == "lora=null" else "adapter", ""
    for messages in (chat("disk full")["messages"], row["messages"]):
        tuned, base = stock_answer(run, messages), stock_answer(run, messages, tuned=False)
        assert tuned != base
        expected += f"{name}: {tuned}\nbase: {base}\n"
    assert (result.status, result.out) == (0, printable(expected))
    assert "cut off after 6 tokens" in result.err


def test_a_model_too_large_for_one_device_is_spread_over_several(trained, talk, monkeypatch):
    run = trained()
    monkeypatch.setattr(
        "orchestrator.chat.session.local_devices", lambda _: [torch.device("cpu")] * 3
    )
    expected = printable(f"{stock_answer(run, chat('disk')['messages'])}\n")
    for free, spread in ((80, False), (1e-6, True)):
        monkeypatch.setattr("orchestrator.chat.devices.free_gib", lambda _, free=free: free)
        result = talk(run.folder, "disk")
        assert (result.out, "spread over 2 GPUs" in result.err) == (expected, spread)


def test_a_person_gets_a_conversation_with_the_trained_system_prompt(trained, talk, tmp_path):
    system = {"role": "system", "content": "red queue"}
    rows = [{"messages": [system, *row["messages"]]} for row in uneven_rows(4, 0)]
    run = trained(f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}")
    result = talk(run.folder, "disk\nnode\n/new\nnode\n", stdin=Keyboard)
    first = stock_answer(run, [system, *chat("disk")["messages"]])
    second = stock_answer(run, [system, *chat("disk", first, "node")["messages"]])
    fresh = stock_answer(run, [system, *chat("node")["messages"]])
    assert second != fresh and result.out == printable(f"{first}\n{second}\n{fresh}\n")
    assert "as in the run's data: red queue" in result.err
    (run.folder / "tokens/train.arrow").write_bytes(b"cut")
    assert talk(run.folder, "node").out == printable(f"{fresh}\n")
    (tmp_path / "rows.jsonl").unlink()
    assert "give it with --system" in talk(run.folder, "node").err
    bare = stock_answer(run, chat("node")["messages"])
    assert bare != fresh and talk(run.folder, "node", "--system", "").out == printable(f"{bare}\n")


def test_a_wrong_base_and_bad_lines_are_refused(trained, talk, tiny_model, tmp_path):
    run = trained()
    wrong = talk(run.folder, "disk", f"model.path={tiny_model('mistral')}")
    assert (wrong.status, wrong.out) == (2, "") and "is not the base" in wrong.err
    assert "stdin:2: " in talk(run.folder, '\n{"messages": []}').err
    assert "stdin:1: the prompt is" in talk(run.folder, "disk " * 5000).err

    (sweep := tmp_path / "sweep").mkdir()
    (sweep / "sweep.json").write_text('{"status": "running", "trials": []}')
    assert "no winner yet" in talk(sweep, "disk").err
    shutil.copytree(run.folder / "adapter", sweep / "adapter")
    shutil.copy(run.folder / "record.json", sweep)
    assert talk(sweep, "disk").out == talk(run.folder / "adapter", "disk").out != ""
