"""The model card. It names no host, no folder and no row, since it is made to be published."""

import re
from pathlib import Path

import yaml

from orchestrator.config.schema import Config
from orchestrator.evaluation.metrics import label_of, metric
from orchestrator.export.serving import Written
from orchestrator.runs.parts import Ancestor
from orchestrator.runs.record import Record
from orchestrator.runs.scores import Scores
from orchestrator.wording import printable
from trainers.storage.stores import is_uri

MOST_METRICS = 40
LOAD_MODEL = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(FOLDER)
tokenizer = AutoTokenizer.from_pretrained(FOLDER)"""
LOAD_ADAPTER = """\
from peft import PeftModel
from transformers import {loader}, AutoTokenizer, GenerationConfig

base = {loader}.from_pretrained(BASE{options}){changes}
base.generation_config = GenerationConfig.from_pretrained(FOLDER)
model = PeftModel.from_pretrained(base, FOLDER)
tokenizer = AutoTokenizer.from_pretrained(FOLDER)"""
NF4_FILE = "bitsandbytes.json"
LOAD_NF4 = f"""\
import json
from transformers import BitsAndBytesConfig

with open(f"{{FOLDER}}/{NF4_FILE}") as file:
    nf4 = BitsAndBytesConfig.from_dict(json.load(file))

"""
ROUND_EXPERTS = """
# Training had the experts in NF4 too, which transformers leaves out.
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

for name, weights in base.named_parameters():
    if ".experts." in name and weights.ndim == 3:
        for expert in weights.data.view(len(weights), -1, 64):
            packed = quantize_4bit(expert, compress_statistics=True, quant_type="nf4")
            expert.copy_(dequantize_4bit(*packed))"""
EDITED = "These files were changed after training, so the run's loss and scores are not theirs."


def model_card(
    record: Record, scores: Scores | None, written: Written, *, whole: bool, edited: bool = False
) -> str:
    """`scores` are those of the latest test."""
    config, base, best = record.config, record.model, None if edited else record.best
    lora, on_hub = config.lora, not (is_uri(base.path) or Path(base.path).is_absolute())
    front: dict[str, object] = {
        "library_name": "gguf" if written.is_gguf else "transformers" if whole else "peft",
        "pipeline_tag": "text-generation",
        "tags": ["raysft", config.train.objective, *(["lora"] if lora else [])],
    }
    if on_hub:
        front["base_model"] = base.path
        front["base_model_relation"] = "finetune" if whole else "adapter"
    name = _text(base.path if on_hub else Path(base.path).name)
    kind = "A full fine-tune of" if lora is None else "A LoRA adapter for"
    if lora and whole:
        kind = "A LoRA adapter, merged into"
    rows = ", ".join(f"{split.kept:,} {key}" for key, split in record.data.splits.items())
    facts = {
        "Base": f"{name}, {'commit' if on_hub else 'fingerprint'} {base.fingerprint}",
        "Rows": rows,
        "Steps": f"{record.last_step:,} of {config.train.global_batch} rows, "
        f"at a peak learning rate of {config.train.lr:g}",
    }
    if config.paired:
        facts["Objective"] = f"{config.train.objective.upper()}, beta {config.train.beta:g}"
    if record.lineage:
        facts["Earlier stages"] = ", then ".join(map(_stage, record.lineage))
    if lora:
        scaling = " (rsLoRA)" if lora.rslora else ""
        facts["DoRA" if lora.dora else "LoRA"] = (
            f"rank {lora.rank}, alpha {lora.alpha:g}{scaling}, on {_text(', '.join(lora.targets))}"
        )
    if best:
        loss = "validation loss" if config.validates else "loss on some training rows"
        facts["These weights"] = f"step {best.step:,}, {loss} {best.val_loss:.4f}"
    facts["Software"] = _text(", ".join(" ".join(pair) for pair in record.versions.items()))
    loading = [
        f"```python\n{LOAD_MODEL if whole else _load_adapter(written, config)}\n```",
        "Use the chat template in this folder: it is the one that was trained."
        + " Send the system prompt that it was trained with, too." * bool(config.data.system),
    ]
    parts = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {_text(record.name)}",
        f"{kind} {name}. The base's licence applies.",
        "## Use",
        *([] if written.is_gguf else loading),
        *written.notes,
        *(f"```sh\n{command}\n```" for command in written.commands("FOLDER", "BASE")),
        *([EDITED] if edited else _results(record, scores)),
        "## Training",
        "\n".join(f"- {key}: {value}" for key, value in facts.items()),
    ]
    return "\n\n".join(parts) + "\n"


def _stage(stage: Ancestor) -> str:
    known = (
        stage.objective and stage.best and f" ({stage.objective.upper()}, step {stage.best.step:,})"
    )
    return _text(stage.name) + (known or "")


def _load_adapter(written: Written, config: Config) -> str:
    options = "".join(f", {key}={value!r}" for key, value in written.overrides.items())
    changes = ROUND_EXPERTS * written.nf4_experts
    if written.vocabulary:
        changes += f"\nbase.resize_token_embeddings({written.vocabulary})"
    if config.model.quantize:
        options += ", quantization_config=nf4, dtype=nf4.bnb_4bit_compute_dtype"
    code = LOAD_ADAPTER.format(loader=written.loader, options=options, changes=changes)
    return LOAD_NF4 * bool(config.model.quantize) + code


def _results(record: Record, scores: Scores | None) -> list[str]:
    if not scores:
        return ["## Blind test", "None was taken, and a lower loss is not proof."]
    what = "prompts" if scores.seen_rows is None else "unseen prompts"
    all_seen = f"No verdict: training or validation saw all {scores.seen_rows or 0:,} prompts."
    parts = ["## Blind test", _table(scores, what) if scores.rows else all_seen]
    if leaked := record.leaked_rows(scores):
        parts.append(f"{leaked:,} of these prompts were trained on, so the scores are too high.")
    if scores.start:
        parts += [
            "## Against the adapter that training started from",
            _table(scores.start, what, "Start"),
        ]
    if (regression := scores.regression) and regression.rows:
        parts += ["## Regression set", _table(regression, "general prompts")]
    return parts


def _table(scores: Scores, what: str, before: str = "Base") -> str:
    lines = [
        f"| {scores.rows:,} {what} | {before} | Tuned | 95% interval of the gain |",
        "| --- | ---: | ---: | ---: |",
    ]
    for name, gain in list(scores.gain.items())[:MOST_METRICS]:
        style = metric(name).format
        base, tuned = (format(side[name], style) for side in (scores.base, scores.adapter))
        interval = f"{gain.low:+{style}} to {gain.high:+{style}}"
        lines.append(f"| {_text(label_of(name))} | {base} | {tuned} | {interval} |")
    return "\n".join(lines)


def _text(text: str) -> str:
    """Names come from users' data, and must not become Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~#!$]|\b_|_\b", r"\\\g<0>", " ".join(printable(text).split()))
