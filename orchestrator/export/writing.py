"""Fills an export's folder in the form that is asked for, and checks it against the run."""

import shlex
import shutil
from functools import partial
from pathlib import Path

from orchestrator.export import checking
from orchestrator.export.config_files import copy_files, set_template_defaults
from orchestrator.export.gguf import GGUF_FILE, LlamaCpp
from orchestrator.export.modelfile import MODELFILE, modelfile
from orchestrator.export.serving import ADAPTER_NAME, Written
from orchestrator.export.weights import write_adapter, write_model
from orchestrator.models.model import Model
from orchestrator.runs.result import Result
from trainers.storage.model_files import weight_files

UNCHECKED = "It was not checked against the run, as --no-check asks."
PROMPTS_ONLY = "Its prompts and stop tokens were checked against the run. Its weights were not: {}."


def write_export(
    result: Result,
    base: Model | None,
    draft: Path,
    dtype: str | None,
    llama_cpp: LlamaCpp | None,
    *,
    check: bool,
) -> Written:
    """`dtype` is that of a whole model, and None for an adapter."""
    folder = draft / "merged" if llama_cpp else draft
    folder.mkdir(exist_ok=True)
    whole = base and dtype and write_model(result, base, folder, dtype)
    written = whole or write_adapter(result, base, folder)
    set_template_defaults(folder, result.config.model.template_args)
    if base and llama_cpp:
        return _as_gguf(result, base, folder, llama_cpp, check=check)
    written.checked = _checked(result, base, folder, written, bool(whole)) if check else UNCHECKED
    return written


def _checked(
    result: Result, base: Model | None, folder: Path, written: Written, whole: bool
) -> str:
    template = base.template if base else result.template(result.weights)
    checking.check_prompts(folder, template, own_code=result.config.model.trust_remote_code)
    if base is None or not all(file.exists() for file in weight_files(base.spec.folder)):
        return PROMPTS_ONLY.format("the base's are not on this machine")
    wrapped = written.loader != Written.loader
    if written.nf4_experts or (wrapped and (base.spec.quantize or base.quantization)):
        return PROMPTS_ONLY.format("stock PEFT cannot take this base as training held it")
    if (device := checking.device_for(base)) is None:
        return PROMPTS_ONLY.format("the model does not fit in this machine's memory")
    if (expected := checking.expectation_of(result, base, device)) is None:
        return PROMPTS_ONLY.format("the run's validation tokens are not here")
    model = checking.stock_model(folder, base, written.loader, device, whole=whole)
    return expected.hold(
        partial(checking.log_probs_in, model), checking.HALF_NOISE * written.rounded
    )


def _as_gguf(
    result: Result, base: Model, merged: Path, llama_cpp: LlamaCpp, *, check: bool
) -> Written:
    folder, template = merged.parent, base.template
    # The converter takes SentencePiece's own file where a model has one.
    copy_files(base.spec.folder, base.spec.folder.glob("tokenizer.model"), merged)
    llama_cpp.convert(merged, file := folder / GGUF_FILE, result.record.name)
    copy_files(merged, [*merged.glob("LICENSE*"), *merged.glob("NOTICE*")], folder)
    shutil.rmtree(merged)
    (folder / MODELFILE).write_text(modelfile(template), encoding="utf-8")
    notes = [f"The weights are {llama_cpp.form}. The Modelfile's template writes no tools."]
    written = Written(notes, commands=_gguf_commands, is_gguf=True, checked=UNCHECKED)
    if check:
        device = checking.device_for(base) if llama_cpp.server else None
        expected = checking.expectation_of(result, base, device) if device else None
        written.checked = llama_cpp.check(file, template, expected)
    return written


def _gguf_commands(folder: str, _base: str) -> list[str]:
    return [
        shlex.join(["llama-server", "-m", f"{folder}/{GGUF_FILE}", "--jinja"]),
        shlex.join(["ollama", "create", ADAPTER_NAME, "-f", f"{folder}/{MODELFILE}"]),
    ]
