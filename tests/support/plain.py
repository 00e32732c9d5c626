"""Fine-tuning the plain way, one row at a time, with stock transformers and PEFT.

Of raysft it uses only the order of the rows.
"""

import hashlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, get_scheduler

from tests.support.tiny import read_jsonl
from trainers.batching.order import rows_of_step

SETTINGS = {
    "steps",
    "global_batch",
    "lr",
    "schedule",
    "warmup",
    "weight_decay",
    "eps",
    "eval_every",
}


def encode(tokenizer, row):
    """ChatML, written out by hand."""
    tokens, labels = [], []
    for turn in row["messages"]:
        pieces = (f"<|im_start|>{turn['role']}\n", turn["content"] + "<|im_end|>", "\n")
        for index, piece in enumerate(pieces):
            ids = tokenizer.encode(piece, add_special_tokens=False)
            tokens += ids
            labels += ids if index == 1 and turn["role"] == "assistant" else [-100] * len(ids)
    return torch.tensor(tokens), torch.tensor(labels)


def encoded(model_folder, data_file):
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    return [encode(tokenizer, row) for row in read_jsonl(data_file)]


def mean_loss(model, rows):
    total = sum(
        F.cross_entropy(model(input_ids=tokens[None]).logits[0, :-1], labels[1:], reduction="sum")
        for tokens, labels in rows
    )
    return total / sum((labels != -100).sum() for _, labels in rows)


def balancing_loss(model, rows):
    """transformers' own for each row, weighted by the row's length without its last newline."""
    losses = [
        model(input_ids=tokens[None, :-1], output_router_logits=True).aux_loss * (len(tokens) - 1)
        for tokens, _ in rows
    ]
    return sum(losses) / sum(len(tokens) - 1 for tokens, _ in rows)


def load_base(folder, nf4=False, experts=True, **changes):
    """transformers leaves fused `experts` out of NF4, so they are taken through it here."""
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,
    )
    options = {"quantization_config": quantization, "device_map": "cpu"} if nf4 else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options, **changes)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # It computes in bfloat16, with no gradient.
    for name, weights in model.named_parameters() if nf4 and experts else ():
        fused = ".experts." in name and weights.ndim == 3
        for expert in weights.data.view(len(weights), -1, 64) if fused else ():
            packed = quantize_4bit(expert, compress_statistics=True, quant_type="nf4")
            expert.copy_(dequantize_4bit(*packed))
    return model


def delivered_model(run):
    """What a user gets from the run's result with the stock libraries."""
    config = run.record["config"]
    if config["lora"] is None:
        return load_base(run.folder / "model")
    model = config["model"]
    base = load_base(model["path"], bool(model["quantize"]), model.get("quantize_experts"))
    return PeftModel.from_pretrained(base, run.folder / "adapter").eval()


@torch.no_grad()
def delivered_val_loss(run):
    config = run.record["config"]
    rows = encoded(config["model"]["path"], Path(config["data"]["validation"][0]))
    return mean_loss(delivered_model(run), rows).item()


def assert_delivers_its_best(run):
    assert delivered_val_loss(run) == pytest.approx(run.record["best"]["val_loss"], abs=1e-4)


def assert_stock_answers(run):
    """The blind test's answers are those of stock greedy decoding, one prompt at a time."""
    config = run.record["config"]
    base, most = config["model"]["path"], config["blind_test"]["max_new_tokens"]
    tokenizer = AutoTokenizer.from_pretrained(base)
    models = {"base": load_base(base), "adapter": delivered_model(run)}
    assert len(run.predictions) == run.record["data"]["test"]["kept"]
    assert any(line["base"] != line["adapter"] for line in run.predictions)
    for line in run.predictions:
        prompt = tokenizer.apply_chat_template(line["prompt"], add_generation_prompt=True)
        ids = torch.tensor([prompt["input_ids"]])
        for side, model in models.items():
            output = model.generate(input_ids=ids, max_new_tokens=most, do_sample=False)
            answer = tokenizer.decode(output[0, ids.shape[1] :])
            assert line[side] == answer.removesuffix("<|im_end|>")


def train(config, lora, *, frozen=(), balance=0.0, start=None):
    """`lora` holds LoraConfig's arguments, or is None; or `start` is an adapter. Gives curves by name.

    All the processes of one pytest run share the curves, by the content of all that decides them.
    """
    if lora is not None:
        lora = {"r": config.lora.rank, "lora_alpha": config.lora.alpha, **lora}
    paths = [Path(config.model.path), config.data.train[0], config.data.validation[0], start]
    settings = config.train.model_dump(include=SETTINGS) | {
        "seed": config.seed,
        "nf4": bool(config.model.quantize),
        "nf4_experts": config.model.quantize_experts,
        "lora": lora,
        "frozen": frozen,
        "balance": balance,
    }
    key = json.dumps([settings, *(path and _digest(path) for path in paths)], sort_keys=True)
    name = f"plain-{hashlib.sha256(key.encode()).hexdigest()}.json"
    file = Path(os.environ["RAYSFT_TEST_SHARED"], name)
    if not file.exists():
        draft = file.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(_train(*paths, SimpleNamespace(**settings))))
        draft.replace(file)
    return json.loads(file.read_text())


def _digest(path):
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]


def _train(folder, train_file, validation_file, start, settings):
    rows, held = encoded(folder, train_file), encoded(folder, validation_file)
    model, balance = load_base(folder, settings.nf4, settings.nf4_experts), settings.balance
    if start:
        model = PeftModel.from_pretrained(model, start, is_trainable=True)
    elif settings.lora:
        torch.manual_seed(settings.seed)
        model = get_peft_model(model, LoraConfig(**settings.lora))
    for name, parameter in model.named_parameters():
        if name.endswith(settings.frozen):
            parameter.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=settings.lr, eps=settings.eps)

    def losses(_step, order):
        loss = mean_loss(model, batch := [rows[index] for index in order])
        return loss, loss + balance * balancing_loss(model, batch) if balance else loss

    return follow(model, optimizer, losses, len(rows), held, settings)


def follow(model, optimizer, losses, rows, held, settings):
    """`losses` gives the loss that is shown, and the one that is trained on."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    name = settings.schedule.replace("constant", "constant_with_warmup")
    schedule = get_scheduler(name, optimizer, int(settings.warmup), settings.steps)
    curves = {"loss": [], "grad_norm": [], "lr": [], "val_loss": []}
    for step in range(settings.steps + 1):
        if step:
            model.train()
            loss, whole = losses(
                step, rows_of_step(step, rows, settings.global_batch, settings.seed)
            )
            whole.backward()
            curves["loss"].append(loss.item())
            curves["grad_norm"].append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
            curves["lr"].append(schedule.get_last_lr()[0])
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if step % settings.eval_every == 0 or step == settings.steps:
            with torch.no_grad():
                curves["val_loss"].append(mean_loss(model.eval(), held).item())
    return curves
