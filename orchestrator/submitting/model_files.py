"""Finds the files in a model's or an adapter's folder that training reads, without importing transformers."""

import json
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.submitting.python_files import with_imports

CONFIGS = ("config.json", "tokenizer_config.json")
DESCRIPTIONS = (
    *CONFIGS, "generation_config.json", "preprocessor_config.json", "processor_config.json",
    "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json",
    "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tokenizer.model.v[0-9]",
    "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "tiktoken.model",
    "*.tiktoken", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
)  # fmt: skip
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
TOKENS = "tokens/*.arrow"
OF_A_RUN = ("record.json", "metrics.jsonl", "adapter/*", "tokenizer/*", TOKENS)
OF_AN_ADAPTER = (
    "adapter_config.json",
    "adapter_model.*",
    "chat_template.jinja",
    "tokenizer_config.json",
)


def model_files(folder: Path, *, own_code: bool) -> list[Path]:
    if not (folder / "config.json").is_file():
        raise InputError(
            f"{folder} is not a model's folder, with a config.json. A path on the cluster starts with /."
        )
    files = [file for pattern in DESCRIPTIONS for file in folder.glob(pattern)]
    files += _weights(folder) + (_code(folder) if own_code else [])
    if folder.name == "model" and (record := folder.with_name("record.json")).is_file():
        files += [record, *folder.parent.glob(TOKENS)]  # A full fine-tune's, as for an adapter.
    return sorted({file for file in files if file.is_file()})


def _weights(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    shards = set(map(str, _section(folder / INDEX_FILE, "weight_map").values()))
    return [folder / INDEX_FILE, *(f for f in folder.glob("*.safetensors") if f.name in shards)]


def _code(folder: Path) -> list[Path]:
    """The modules that `auto_map` names, as in `modeling_x.Model`, and those that they import."""
    entries = [entry for name in CONFIGS for entry in _section(folder / name, "auto_map").values()]
    classes = [
        name for entry in entries for name in (entry if isinstance(entry, list) else [entry])
    ]
    modules = {str(name).rpartition(".")[0] for name in classes}
    named = [file for file in folder.glob("*.py") if file.stem in modules]
    return [file for module in named for file in with_imports(module, absolute=False)]


def _section(file: Path, key: str) -> dict[str, Any]:
    try:
        section = json.loads(file.read_bytes()).get(key) if file.is_file() else None
    except (ValueError, AttributeError):
        raise InputError(f"{file} should hold a JSON object. Mend it, or copy it anew.") from None
    return section if isinstance(section, dict) else {key: section} if section else {}


def adapter_files(folder: Path) -> list[Path]:
    """Of a run, also the tokens that it trained on, so that the blind test can leave their prompts out."""
    is_run = (folder / "record.json").is_file()
    if not (is_run or (folder / "adapter_config.json").is_file()):
        raise InputError(
            f"{folder} is neither a run nor a PEFT adapter's folder. A path on the cluster starts with /."
        )
    files = (
        file for pattern in (OF_A_RUN if is_run else OF_AN_ADAPTER) for file in folder.glob(pattern)
    )
    return sorted(filter(Path.is_file, files))
