"""What a config's LoRA covers in its model."""

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.models.model import Model
from trainers.job import LoraSpec


def lora_spec(config: Config, model: Model) -> LoraSpec | None:
    from trainers.modeling.module_map import map_modules
    from trainers.modeling.targets import TargetError, resolve_saved_modules, resolve_targets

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
    return LoraSpec(lora.rank, lora.alpha, modules, experts, saved, lora.dropout, lora.rslora)
