"""Opens what training starts from: the base, and the adapter or the full fine-tune of an earlier stage."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.keys import lookup
from orchestrator.config.loading import ADAPTER_CONFIG, load
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.files.remote import store_at
from orchestrator.models.model import Model, download, open_model
from orchestrator.models.peft_folder import DOWN, PeftFolder, scale_of
from orchestrator.planning.adapter import lora_spec
from orchestrator.runs.copies import local_run, local_tokens
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.lineage import Lineage, earlier_tokens, has_its_start, tokens_of
from orchestrator.runs.names import MARKERS
from orchestrator.runs.parts import Ancestor
from orchestrator.runs.record import Record
from orchestrator.runs.result import Result, open_result
from orchestrator.runs.tokens import SPLITS
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.fallback import without_fallbacks
from trainers.storage.stores import is_uri

FROM_A_RUN = (
    "lora.targets", "lora.modules_to_save", "train.router", "model.template_args", "model.quantize",
    "model.quantize_experts", "model.special_tokens", "model.rope_scaling",
)  # fmt: skip
# Megatron computes each of these in one product with the second, so they have one A factor.
FUSED_IN_MEGATRON = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


@dataclass(frozen=True)
class Opened:
    config: Config
    """With what it takes from `model.adapter`."""
    model: Model
    lineage: Lineage


def open_start(config: Config, begun: tuple[RunFolder, Record] | None = None) -> Opened:
    """`begun` is the run that this config goes on with, which has its own copies."""
    if begun and (opened := _as_begun(config, *begun)):
        return opened
    if config.model.adapter is None:
        return Opened(config, open_model(config), _of_full_fine_tune(config.model.path))
    adapter, run = _find(config.model.adapter)
    inherited = _inherited(config, adapter, run)
    whole = load(config, {key: inherited[key] for key in config.unset(inherited)})
    _refuse_other_settings(whole, adapter, run)
    model = open_model(whole)
    _refuse_another_base(whole, model, adapter, run)
    adapter = adapter.fitted_to(model.skeleton)
    spec = adapter.spec_for(model.skeleton)
    _refuse_other_layers(whole, model, spec, inherited)
    _take_template(model, adapter)
    lineage = _of_run(run.folder, run.record) if run else _of_unknown(config)
    latest = lineage.ancestors[-1].model_copy(update={"adapter_sha256": adapter.sha256})
    ancestors = [*lineage.ancestors[:-1], latest]
    return Opened(whole, model, Lineage(ancestors, lineage.tokens, adapter, spec))


def _as_begun(config: Config, folder: RunFolder, record: Record) -> Opened | None:
    """None if what it started from has to be found again."""
    name, recorded = config.model.adapter, record.config.model.adapter
    # Once its folder is gone, a relative path is taken for a Hub id.
    if name != recorded and not (name and str(recorded).endswith(f"/{name}")):
        return None
    if record.starting_adapter and not has_its_start(folder, record):
        return None
    try:
        lineage = Lineage(record.lineage, earlier_tokens(folder, record))
    except InputError:
        if os.path.exists(name or config.model.path):  # noqa: PTH110
            return None
        raise
    same_base = record.model.path == config.model.path
    model = open_model(config, record.model.revision if same_base else None)
    if record.starting_adapter:
        _take_template(model, adapter := PeftFolder(folder.start))
        lineage = replace(lineage, adapter=adapter, spec=adapter.spec_for(model.skeleton))
    return Opened(config, model, lineage)


def _find(name: str) -> tuple[PeftFolder, Result | None]:
    path = Path(name)
    if is_uri(name):
        with store_at(name) as store:
            is_run = MARKERS & store.listing().keys()
        path = local_run(name, "tokens/") if is_run else download(name, key="model.adapter")
    elif not path.is_absolute():
        path = download(name, key="model.adapter")
    home = path.parent if path.name == "adapter" else path
    if any(os.path.exists(home / marker) for marker in MARKERS):  # noqa: PTH110 (never raises)
        try:
            run = open_result(home, (), "train", ())
        except InputError as error:
            raise InputError(f"model.adapter: {error}") from None
        if run.full:
            raise InputError(f"model.adapter: {name} is a full fine-tune. Name it in model.path.")
        run.warn_if_unfinished()
        return PeftFolder(run.weights), run
    if not os.path.exists(path / ADAPTER_CONFIG):  # noqa: PTH110
        raise InputError(
            f"model.adapter: {name} is neither a run nor a folder with {ADAPTER_CONFIG}. "
            "A whole model belongs in model.path."
        )
    return PeftFolder(path), None


def _inherited(config: Config, adapter: PeftFolder, run: Result | None) -> dict[str, Any]:
    keys, named = (
        adapter.lora_keys | adapter.model_keys,
        adapter.settings.get("base_model_name_or_path"),
    )
    if not keys["lora.targets"]:
        raise InputError(f"model.adapter: {adapter.path} holds no LoRA factors. Copy it again.")
    if run:
        recorded = run.record.config.model_dump(mode="json")
        keys |= {key: lookup(recorded, key) for key in FROM_A_RUN}
    if named == config.model.path and (revision := adapter.settings.get("revision")):
        keys["model.revision"] = revision
    return keys


def _conflict(key: str, ours: object, theirs: object) -> InputError:
    return InputError(f"{key}: is {ours}, and model.adapter has {theirs}. Remove the key.")


def _refuse_other_settings(config: Config, adapter: PeftFolder, run: Result | None) -> None:
    lora, theirs = config.lora, adapter.lora_keys
    assert lora is not None
    for key, ours in (("lora.rank", lora.rank), ("lora.dora", lora.dora)):
        if ours != theirs[key]:
            raise _conflict(key, ours, theirs[key])
    # An export has rsLoRA's scale in its alpha.
    if not math.isclose(scale_of(lora.rank, lora.alpha, lora.rslora), adapter.scale):
        key = "alpha" if lora.alpha != theirs["lora.alpha"] else "rslora"
        raise _conflict(f"lora.{key}", getattr(lora, key), theirs[f"lora.{key}"])
    if run and config.model.template_args != (arguments := run.config.model.template_args):
        raise _conflict("model.template_args", config.model.template_args, arguments)


def _refuse_another_base(
    config: Config, model: Model, adapter: PeftFolder, run: Result | None
) -> None:
    named, remedy = str(adapter.settings.get("base_model_name_or_path") or ""), "Name that one."
    if run:
        named, same = run.record.model.path, model.has_weights_of(run.record.model.document())
    elif os.path.isabs(named) and os.path.isdir(named):  # noqa: PTH112, PTH117
        other = open_model(load(config, {"model.path": named, "model.revision": None}))
        same = model.fingerprint == other.fingerprint or model.spec.folder == other.spec.folder
    else:  # Then only the names can tell.
        same = not named or _short_name(named) == _short_name(config.model.path)
        remedy += f" If it is this one, correct base_model_name_or_path in {ADAPTER_CONFIG}."
    if not same:
        raise InputError(
            f"model.path: {config.model.path} is not the base of model.adapter, which was trained "
            f"on {named}. {remedy}"
        )


def _short_name(name: str) -> str:
    """Also of a snapshot in the hub's cache."""
    return (
        name.partition("/snapshots/")[0]
        .rstrip("/")
        .rpartition("/")[2]
        .rpartition("--")[2]
        .casefold()
    )


def _refuse_other_layers(
    config: Config, model: Model, spec: Any, inherited: dict[str, Any]
) -> None:
    with events.muted():
        asked, given = lora_spec(config, model), config.model_dump(mode="json")
    for key, parts in (
        ("lora.modules_to_save", ["saved_modules"]),
        ("lora.targets", ["modules", "expert_parameters"]),
    ):
        differ = any(getattr(asked, part) != getattr(spec, part) for part in parts)
        if differ and lookup(given, key) != inherited[key]:
            raise _conflict(key, lookup(given, key), inherited[key])
    if asked and set(asked.tokens) != set(spec.tokens):
        raise InputError(
            f"model.special_tokens: these are the tokens {list(asked.tokens)}, and model.adapter trains "
            f"the rows of {list(spec.tokens)}. Name those tokens, in that order; or merge the adapter, "
            "and name the result in model.path."
        )
    theirs = inherited.get("model.special_tokens")
    if theirs and config.model.special_tokens != theirs:  # Their order gives them their numbers.
        raise _conflict("model.special_tokens", config.model.special_tokens, theirs)


def _take_template(model: Model, adapter: PeftFolder) -> None:
    if not (text := adapter.template):
        return
    if model.section.template:
        # An export's begins with the defaults of model.template_args.
        if (
            not without_fallbacks(text)
            .strip()
            .endswith(without_fallbacks(model.template.text).strip())
        ):
            raise _conflict("model.template", model.section.template, "another template")
    else:
        model.template = ChatTemplate.load(model.spec.folder, model.section, text)


def refuse_for_megatron(adapter: PeftFolder) -> None:
    tensors = adapter.tensors()
    for name, factor in tensors.items():
        layer, _, leaf = name.removesuffix(DOWN).rpartition(".")
        partner = f"{layer}.{FUSED_IN_MEGATRON.get(leaf, leaf)}{DOWN}"
        if name.endswith(DOWN) and not (partner in tensors and tensors[partner].equal(factor)):
            raise InputError(
                f"model.adapter: Megatron has one A factor for {FUSED_IN_MEGATRON[leaf]} and {leaf}, "
                "and this adapter does not. Set parallel.engine=fsdp, which takes `ep` too."
            )


def _of_run(folder: RunFolder, record: Record) -> Lineage:
    own = [record.data.splits[name].token_sha256 for name in SPLITS]
    latest = Ancestor(
        name=record.name,
        objective=record.config.train.objective,
        best=record.best,
        token_sha256=own,
    )
    stages = [*record.lineage, latest]
    wanted = [digest for stage in stages for digest in stage.token_sha256]
    if len(tokens := tokens_of(folder, record, wanted)) < len(set(wanted)):
        events.warn(
            f"{folder.tokens('train').parent} is damaged or gone, so the blind test cannot leave out "
            "all the prompts that earlier stages trained on."
        )
    ancestors = [
        stage.model_copy(
            update={
                "adapter_sha256": None,
                "token_sha256": [d for d in stage.token_sha256 if d in tokens],
            }
        )
        for stage in stages
    ]
    return Lineage(ancestors, tokens)


def _of_unknown(config: Config) -> Lineage:
    name = config.model.adapter or ""
    if config.data.test or config.data.test_fraction:
        events.warn(
            "What model.adapter was trained on is not known, so the blind test cannot leave those "
            "prompts out. If a run made it, name the run."
        )
    return Lineage([Ancestor(name=Path(name).name if is_uri(name) or name[0] == "/" else name)])


def _of_full_fine_tune(model: str) -> Lineage:
    run, _, last = model.rpartition("/")
    if last != "model" or not (run.startswith("/") or is_uri(run)):
        return Lineage()
    record = (folder := RunFolder(local_tokens(run))).read_record()
    return _of_run(folder, record) if record and record.full else Lineage()
