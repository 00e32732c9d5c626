"""What a config's LoRA covers in its model."""

from typing import Any

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.models.model import Model
from trainers.job import LoraSpec


def lora_spec(config: Config, model: Model) -> LoraSpec | None:
    from trainers.modeling.module_map import map_modules
    from trainers.modeling.targets import (
        TargetError,
        matching,
        resolve_saved_modules,
        resolve_targets,
    )

    lora, module_map = config.lora, map_modules(model.skeleton)
    if config.train.router and not module_map.routers:
        raise InputError(f"train.router: {config.model.path} has no routers. Remove the key.")
    if lora is None:
        return None
    key = "lora.modules_to_save"
    try:
        saved = resolve_saved_modules(
            model.skeleton, module_map, lora.modules_to_save, routers=config.train.router
        )
        key = "lora.targets"
        modules, experts = resolve_targets(model.skeleton, module_map, lora.targets, saved)
    except TargetError as error:
        raise InputError(f"{key}: {error}") from None
    if module_map.odd_linears and {"all-linear", "attention"} & set(lora.targets):
        names = sorted({name.rpartition(".")[2] for name in module_map.odd_linears})
        events.warn(f"LoRA leaves out {', '.join(names)}: not a plain matrix product.")
    if lora.dora and module_map.expert_parameters:
        beyond = [n for n in module_map.linears if n not in module_map.attention_linears]
        if experts or any(matching(beyond, name) for name in modules):
            raise InputError(
                "lora.dora: PEFT has no DoRA for the MLPs of a mixture of experts. "
                "Set lora.targets=attention, or remove the key."
            )
    tables = _token_tables(model.skeleton, saved) if config.model.special_tokens else ()
    tokens = (
        model.template.tokenizer.convert_tokens_to_ids(config.model.special_tokens)
        if tables
        else ()
    )
    return LoraSpec(
        *(lora.rank, lora.alpha, modules, experts, saved),
        dropout=lora.dropout,
        rslora=lora.rslora,
        dora=lora.dora,
        plus_ratio=lora.plus_ratio,
        tokens=tuple(sorted(set(tokens))),
        token_tables=tables,
    )


def _token_tables(skeleton: Any, saved: tuple[str, ...]) -> tuple[str, ...]:
    """The embeddings and an untied head, unless they are trained whole."""
    tables = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    names = [name for table in tables for name, m in skeleton.named_modules() if m is table]
    frozen = tuple(name.rpartition(".")[2] for name in names if not name.endswith(saved))
    if tables[0].weight is not tables[1].weight:
        return frozen
    if len(frozen) == 1:
        raise InputError(
            "lora.modules_to_save: this model's embeddings and head are one table. With "
            f"model.special_tokens, add {frozen[0]} too, or name neither."
        )
    return frozen[:1]
