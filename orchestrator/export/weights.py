"""Fills an export's folder with weights, and says what its user should know about them."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch

from orchestrator.errors import InputError
from orchestrator.export.companions import copy_files, write_model_settings
from orchestrator.run.result import Result
from orchestrator.terminal import Terminal
from trainers.adapter import WEIGHTS_FILE, read_spec
from trainers.merging import portable
from trainers.merging.changes import adapter_changes, whole_weights
from trainers.merging.merge import Merge
from trainers.merging.stored import StoredTensors
from trainers.model_files import folder_with_weights, weight_files

NOTABLE_ROUNDING = 0.001


@dataclass
class Written:
    notes: list[str] = field(default_factory=list)
    loader: str = "AutoModelForCausalLM"


def write_adapter(result: Result, draft: Path, terminal: Terminal) -> Written:
    written, base = Written(), Path(result.config.model.path)
    copy_files(result.weights, result.weights.rglob("*"), draft)
    if base.is_absolute() and not base.exists() and str(base) == result.record["model"]["path"]:
        terminal.warn(
            f"{base} is not here, so the adapter's names were not checked against it. "
            "For a multimodal base they must be: add model.path=FOLDER."
        )
    else:
        model = result.open_base(terminal)
        adapter_changes(model.skeleton, result.weights, StoredTensors([draft / WEIGHTS_FILE]))
        if (wrapper := portable.published_wrapper(model.spec, model.skeleton)) is not None:
            portable.move_into_wrapper(draft, model.skeleton, wrapper, model.spec)
            written.loader = type(wrapper).__name__
            written.notes.append(
                f"The tensors are named for the whole {written.loader}, which servers load."
            )
        portable.name_base(draft, model.spec)
    if portable.fold_rslora(draft):
        written.notes.append("rsLoRA's scale is folded into lora_alpha; the adapter is the same.")
    spec = read_spec(draft)
    if spec.saved_modules:
        written.notes.append("vLLM refuses adapters with modules_to_save: serve a merged export.")
    elif spec.expert_parameters:
        written.notes.append(
            "Servers read LoRA on experts for only some models: a merged export is the safe way."
        )
    return written


def write_model(result: Result, draft: Path, asked_dtype: str, terminal: Terminal) -> Written:
    model = result.open_base(terminal)
    if result.full and result.config.parallel.engine == "megatron":
        # Megatron saves under the published names already.
        source, fp8 = result.weights, False
    else:
        model.download_weights(terminal)
        source, fp8 = folder_with_weights(model.spec), "quantization_config" in model.settings
    base = StoredTensors(weight_files(source), fp8=fp8)
    if not result.full:
        trained = StoredTensors([result.weights / WEIGHTS_FILE])
        changes = adapter_changes(model.skeleton, result.weights, trained)
    elif source == result.weights:
        trained, changes = base, {}
    else:
        trained = StoredTensors(weight_files(result.weights))
        changes = whole_weights(trained, {name: name for name in trained.shapes})
    dtype = _dtype(result, base) if asked_dtype == "auto" else getattr(torch, asked_dtype)
    merge = Merge(model.skeleton, base, trained, changes, dtype, keep_ties=result.full)
    if merge.size > (free := shutil.disk_usage(draft).free):
        raise InputError(
            f"The model takes {merge.size / 2**30:.1f} GiB, and {free / 2**30:.1f} are free there. "
            "Name a folder on another disk with --to."
        )
    with terminal.progress("writing files", merge.file_count) as advance:
        for done in merge.write(draft):
            advance(done, "")
    name = str(dtype).removeprefix("torch.")
    tokenizer = (file for file in result.weights.rglob("*") if _is_tokenizer_file(file))
    copy_files(result.weights, tokenizer, draft)
    write_model_settings(draft, source, name, model.template, untied=merge.untied)

    notes = [f"The weights are {name}{', dequantized from FP8' if base.scales else ''}."]
    if changes:
        notes[0] += f" Training changed {merge.changed_count:,} of {merge.tensor_count:,} tensors."
    if merge.rounding >= NOTABLE_ROUNDING:
        notes.append(
            f"Rounding to {name} adds an error of {merge.rounding:.1%} of the adapter's update. "
            "An export with model.dtype=float32 has none."
        )
    if merge.untied:
        notes.append("The embeddings and the head were trained apart, so they are no longer tied.")
    if result.config.model.quantize:
        notes.append(
            "The adapter was trained and tested on an NF4 base, and is merged into the "
            "unquantized one, so its answers may differ."
        )
    return Written(notes)


def _dtype(result: Result, base: StoredTensors) -> torch.dtype:
    """The base's own; but a run in float32 gives the answers that it was tested on only in that."""
    if base.scales:
        return torch.bfloat16
    wide = (result.record["setup"] or {}).get("dtype") == "float32"
    return torch.float32 if wide else base.commonest_dtype


def _is_tokenizer_file(file: Path) -> bool:
    weights = ".safetensors" in file.name or file.name.startswith("adapter_")
    return not weights and file.name not in ("config.json", "generation_config.json", "README.md")
