"""Fills an export's folder with weights, and says what its user should know about them."""

import shutil
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel

from orchestrator import events
from orchestrator.errors import InputError
from orchestrator.export.card import NF4_FILE
from orchestrator.export.config_files import copy_files, write_model_settings
from orchestrator.export.serving import VLLM_RANKS, Written, adapter_commands, model_commands
from orchestrator.files.atomic import write_json
from orchestrator.models.model import GENERATION_FILE, Model
from orchestrator.runs.parts import Setup
from orchestrator.runs.record import Record
from orchestrator.runs.result import Result
from orchestrator.templates.chat_template import ChatTemplate
from trainers.events import WorkerError
from trainers.merging import portable
from trainers.merging.changes import (
    Change,
    adapter_changes,
    check_fit,
    on_skeleton,
    weight_reader,
    whole_weights,
)
from trainers.merging.merge import Merge
from trainers.merging.quantized import nf4_changes
from trainers.modeling.adapter import WEIGHTS_FILE, read_spec
from trainers.modeling.module_map import map_modules
from trainers.modeling.quantization import nf4_config
from trainers.modeling.quantized_experts import packable_experts
from trainers.storage.model_files import folder_with_weights, weight_files
from trainers.storage.stored_tensors import StoredTensors

# Shares of the update. Beyond the second, 16 bits are used only if the user asks for them.
NOTABLE_ROUNDING, MOST_ROUNDING = 0.001, 0.25


def write_adapter(result: Result, model: Model | None, draft: Path) -> Written:
    """`model` is None if the base is not here."""
    written = Written()
    copy_files(result.weights, result.weights.rglob("*"), draft)
    if model is None:
        if not (draft / GENERATION_FILE).exists():
            stops = result.template(result.weights).stop_tokens
            write_json(draft / GENERATION_FILE, {"eos_token_id": list(stops)})
    else:
        (adapter := on_skeleton(model.skeleton, read_spec(result.weights))).remove()
        check_fit(adapter, StoredTensors([draft / WEIGHTS_FILE]).shapes, result.weights)
        written.vocabulary = model.spec.vocabulary
        if model.spec.rope_scaling:
            written.overrides = model.rope_overrides
        wrapper = portable.published_wrapper(model.spec, model.skeleton)
        if result.config.model.quantize:
            loaded = model.skeleton if wrapper is None else wrapper
            write_json(draft / NF4_FILE, _nf4_config(result, loaded).to_dict())
            written.notes.append(
                f"It was trained on the base in NF4: load that as {NF4_FILE} says, or serve a "
                "merged export, which holds those weights."
            )
            quantized = result.config.model.quantize_experts and packable_experts(model.skeleton)
            written.nf4_experts = bool(quantized)
        if wrapper is not None:
            portable.move_into_wrapper(draft, model.skeleton, wrapper, model.spec)
            written.loader = type(wrapper).__name__
            written.notes.append(
                f"The tensors are named for the whole {written.loader}, which servers load."
            )
        portable.name_base(draft, model.spec)
        write_json(draft / GENERATION_FILE, model.generation_settings())
    if own_prompts := _prompts_differ_from_base(result, model):
        written.notes.append(
            "The template or the stop tokens are not the base's, so a server needs this folder's."
        )
    if portable.fold_rslora(draft):
        written.notes.append("rsLoRA's scale is folded into lora_alpha; the adapter is the same.")
    spec = read_spec(draft)
    if spec.saved_modules:
        written.notes.append("vLLM refuses adapters with modules_to_save: serve a merged export.")
    elif spec.dora or spec.tokens:
        what = "DoRA" if spec.dora else "trained tokens"
        written.notes.append(f"vLLM takes no adapter with {what}: serve a merged export.")
    elif result.config.model.rope_scaling:
        written.notes.append("It needs its base's RoPE scaled, as a merged export has it.")
    elif spec.expert_parameters:
        written.notes.append(
            "Servers read LoRA on experts for only some models: a merged export is the safe way."
        )
    elif spec.rank > VLLM_RANKS[-1]:
        written.notes.append(f"vLLM takes no rank above {VLLM_RANKS[-1]}: serve a merged export.")
    elif not (section := result.config.model).quantize:
        on_hub = section.path == result.record.model.path
        commit = result.record.model.revision if on_hub else None
        own_code = section.trust_remote_code
        written.commands = partial(
            adapter_commands,
            rank=spec.rank,
            commit=commit,
            own_code=own_code,
            own_prompts=own_prompts,
        )
    return written


def write_model(result: Result, model: Model, draft: Path, asked_dtype: str) -> Written:
    if result.full and result.config.parallel.engine == "megatron":
        # Megatron saves under the published names already.
        source, quantization = result.weights, None
    else:
        model.download_weights()
        source, quantization = folder_with_weights(model.spec), model.quantization
    base = StoredTensors(weight_files(source), quantization)
    try:
        base.check_scales()
    except WorkerError as error:
        raise InputError(f"{error} Or export the adapter instead.") from None
    quantized, notes = _nf4_changes(result, model, base), []
    if not result.full:
        trained, stored = (
            StoredTensors([result.weights / WEIGHTS_FILE]),
            weight_reader(model.skeleton, base),
        )

        def as_trained(key: str) -> torch.Tensor:
            return quantized[key].read(None) if key in quantized else stored(key)

        changes = adapter_changes(model.skeleton, result.weights, trained, as_trained)
    elif source == result.weights:
        trained, changes = base, {}
    else:
        trained = StoredTensors(weight_files(result.weights))
        changes = whole_weights(trained, {name: name for name in trained.shapes})
    dtype = _dtype(result, base) if asked_dtype == "auto" else getattr(torch, asked_dtype)
    tied = result.full or bool(read_spec(result.weights).token_tables)
    merge = Merge(
        model.skeleton, base, trained, changes, dtype, keep_ties=tied, quantized=quantized
    )
    narrow = asked_dtype == "auto" and dtype != torch.float32 and not result.full
    if narrow and (share := merge.sample_rounding()) > MOST_ROUNDING:
        notes.append(
            f"In {_name(dtype)}, rounding would add an error of {share:.0%} of the adapter's "
            "update. Serve these weights in float32, or else serve the adapter."
        )
        merge.dtype = torch.float32
    if merge.size > (free := shutil.disk_usage(draft).free):
        raise InputError(
            f"The model takes {merge.size / 2**30:.1f} GiB, and {free / 2**30:.1f} are free there. "
            "Name a folder on another disk with --to."
        )
    with events.progress("writing files", merge.file_count) as advance:
        for done in merge.write(draft):
            advance(done, "")
    name = _name(merge.dtype)
    tokenizer = (file for file in result.weights.rglob("*") if _is_tokenizer_file(file))
    copy_files(result.weights, tokenizer, draft)
    write_model_settings(draft, source, name, model, untied=merge.untied)

    notes.insert(0, f"The weights are {name}{', dequantized' if quantization else ''}.")
    if changes:
        notes[0] += f" Training changed {merge.changed_count:,} of {merge.tensor_count:,} tensors."
    if merge.rounding >= NOTABLE_ROUNDING:
        notes.append(
            f"Rounding to {name} adds an error of {merge.rounding:.1%} of the adapter's update. "
            "An export with model.dtype=float32 has none."
        )
    if merge.untied:
        notes.append("The embeddings and the head were trained apart, so they are no longer tied.")
    if quantized:
        notes.append(
            f"{len(quantized):,} of the base's weights have the NF4 values that the adapter was "
            "trained and tested on. Do not quantize them to NF4 again."
        )
    float32, own_code = merge.dtype == torch.float32, result.config.model.trust_remote_code
    commands = partial(model_commands, float32=float32, own_code=own_code)
    return Written(notes, rounded=not float32, commands=commands)


def _prompts_differ_from_base(result: Result, model: Model | None) -> bool:
    section = result.config.model
    own = section.template or section.template_args or section.special_tokens
    if own or (result.weights / GENERATION_FILE).exists():
        return True
    if model is None:
        return False
    try:
        given = ChatTemplate.load(model.spec.folder, section)
    except InputError:
        return True
    given.settle(())
    other_stops = set(model.template.stop_tokens) != set(given.model_stops)
    return given.text != result.record.template.text or other_stops


def _setup(result: Result) -> Setup:
    if result.record.setup is None:
        raise InputError(f"{result.folder.record_file} has lost its `setup`. {Record.REMEDY}")
    return result.record.setup


def _nf4_config(result: Result, shapes: PreTrainedModel) -> BitsAndBytesConfig:
    dtype = getattr(torch, _setup(result).dtype)
    return nf4_config(shapes, map_modules(shapes), dtype, read_spec(result.weights).saved_modules)


def _nf4_changes(result: Result, model: Model, base: StoredTensors) -> dict[str, Change]:
    if not result.config.model.quantize:
        return {}
    if find_spec("bitsandbytes") is None:
        raise InputError(
            "Merging a QLoRA run needs bitsandbytes. Install raysft with its `qlora` extra."
        )
    # bitsandbytes has other kernels for a CPU, so the run's kind of device is used if there is one.
    on_gpu = any(worker.gpu for worker in result.record.hardware or ())
    device = torch.device("cuda" if on_gpu and torch.cuda.is_available() else "cpu")
    config, experts = _nf4_config(result, model.skeleton), result.config.model.quantize_experts
    changes = nf4_changes(model.skeleton, base, config, device, experts=experts)
    count = sum(change.shape.numel() for change in changes.values())
    if count != (trained := _setup(result).quantized_parameters):
        raise InputError(
            f"The run quantized {trained:,} weights, and here {count:,} would be. Merge with the "
            f"transformers that trained it, {result.record.versions.get('transformers')}."
        )
    return changes


def _dtype(result: Result, base: StoredTensors) -> torch.dtype:
    """The base's own; but a run in float32 gives the answers that it was tested on only in that."""
    if base.scales or base.quantized:
        return torch.bfloat16
    wide = result.record.setup is not None and result.record.setup.dtype == "float32"
    return torch.float32 if wide else base.commonest_dtype


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_tokenizer_file(file: Path) -> bool:
    weights = ".safetensors" in file.name or file.name.startswith("adapter_")
    return not weights and file.name not in ("config.json", "generation_config.json", "README.md")
