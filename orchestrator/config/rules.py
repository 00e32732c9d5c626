"""Rules that span several keys. Each refusal names a combination that does work."""

import json
import math

from orchestrator.config.deepspeed_json import adopt_deepspeed_json
from orchestrator.config.keys import Conflict
from orchestrator.config.schema import DEFAULT_EPOCHS, Config, ParallelSection
from trainers.megatron.arguments import RESERVED

DEFAULT_ZERO = 2
# For LoRA, and for a full fine-tune.
PREFERENCE_RATES = {"dpo": (1e-5, 1e-6), "orpo": (5e-5, 8e-6)}
ENGINE_KEYS = {
    ("deepspeed",): ("zero", "offload_optimizer", "offload_parameters", "nvme_path", "deepspeed"),
    ("fsdp",): ("hybrid",),
    ("megatron",): ("tp", "pp", "etp", "layout", "interleave", "mtp", "megatron"),
    ("fsdp", "megatron"): ("ep", "cp"),
}
RESERVED_TEMPLATE_ARGS = {
    "messages",
    "conversation",
    "tools",
    "tokenize",
    "add_generation_prompt",
    "chat_template",
}


def settled(config: Config) -> Config:
    """The config with the defaults that depend on other keys filled in."""
    if "SWANLAB_API_KEY" in config.env:
        raise Conflict(
            "env.SWANLAB_API_KEY",
            "`env` goes to the workers, which need no key. "
            "Take it out; export the variable where the command runs, or use `swanlab login`.",
        )
    for tracker in ("wandb", "mlflow"):
        for name in config.env if getattr(config.tracking, tracker) else ():
            if name.startswith(f"{tracker.upper()}_"):
                raise Conflict(
                    f"env.{name}",
                    "`env` goes to the workers, and the trackers run beside the driver. "
                    "Take it out, and export the variable where the command runs.",
                )
    _check_training(config)
    _check_engine_keys(config)
    train, parallel = config.train, config.parallel
    if train.steps is None and train.epochs is None:
        train = train.model_copy(update={"epochs": float(DEFAULT_EPOCHS)})
    if config.paired and config.unset(["train.lr"]):
        train = train.model_copy(update={"lr": PREFERENCE_RATES[train.objective][not config.lora]})
        train.model_fields_set.discard("lr")  # So that it follows an override of the objective.
    if parallel.engine == "deepspeed":
        parallel = adopt_deepspeed_json(config)
        parallel = parallel.model_copy(update={"zero": parallel.zero or DEFAULT_ZERO})
    if parallel.engine == "megatron":
        _check_megatron(config)
    fewest = parallel.pp * math.lcm(parallel.tp * parallel.cp, parallel.etp * parallel.ep)
    if fewest > 1 and "workers" not in parallel.model_fields_set:
        parallel = parallel.model_copy(update={"workers": fewest})
    config = config.model_copy(update={"train": train, "parallel": parallel})
    _check_elastic(config.parallel)
    _check_offload(config)
    _check_quantization(config)
    _check_optimizer(config)
    return config


def _check_training(config: Config) -> None:
    train = config.train
    if train.steps is not None and train.epochs is not None:
        raise Conflict("train.epochs", "train.steps is given too; keep one of them.")
    if train.warmup >= 1 and not float(train.warmup).is_integer():
        raise Conflict("train.warmup", "give a share below 1, or a whole number of steps.")
    if train.router_balance is not None and not train.router:
        raise Conflict("train.router_balance", "has no effect unless train.router is true.")
    if train.on_prompts and config.paired:
        raise Conflict("train.on_prompts", f"{train.objective} compares answers alone. Remove it.")
    if config.model.adapter and config.lora is None:
        raise Conflict(
            "model.adapter",
            "needs a `lora` section. To train all weights from there, merge it with "
            "`raysft export RUN --merge`, and name the result in model.path.",
        )
    for name in RESERVED_TEMPLATE_ARGS & set(config.model.template_args):
        raise Conflict(f"model.template_args.{name}", "is set by raysft itself; remove it.")
    for name, rule in config.blind_test.fields.items():
        if (rule.equals is None) == (rule.contained_in is None):
            raise Conflict(f"blind_test.fields.{name}", "give either `equals` or `contained_in`.")


def _check_engine_keys(config: Config) -> None:
    parallel = config.parallel
    for engines, keys in ENGINE_KEYS.items():
        for key in keys:
            default = ParallelSection.model_fields[key].default
            if parallel.engine not in engines and getattr(parallel, key) != default:
                off = json.dumps(default)
                raise Conflict(
                    f"parallel.{key}",
                    f"belongs to parallel.engine={' or '.join(engines)}, and the engine is "
                    f"{parallel.engine}. Choose that engine, or set parallel.{key}={off}.",
                )


def _check_megatron(config: Config) -> None:
    lacking = {
        "model.quantize": config.model.quantize,
        "model.dtype": config.model.dtype == "float16",
        "lora.modules_to_save": config.lora and config.lora.modules_to_save,
        "train.router": config.train.router,
        "lora.dora": config.lora and config.lora.dora,
        "lora.plus_ratio": config.lora and config.lora.plus_ratio != 1,
        "model.special_tokens": config.model.special_tokens,
        "model.rope_scaling": config.model.rope_scaling,
        "train.neftune_alpha": config.train.neftune_alpha,
    }
    for key, asked in lacking.items():
        if asked:
            raise Conflict(
                key, "this does not work on Megatron. Remove it, or use parallel.engine=fsdp."
            )
    for name in RESERVED.keys() & config.parallel.megatron.keys():
        remedy = (
            f"set {RESERVED[name]} instead"
            if RESERVED[name]
            else "its loss and checkpoints depend on it. Remove it"
        )
        raise Conflict(f"parallel.megatron.{name}", f"is decided by raysft; {remedy}.")
    if not isinstance(config.parallel.megatron.get("megatron_extra_kwargs", {}), dict):
        raise Conflict("parallel.megatron.megatron_extra_kwargs", "should be a mapping.")


def _check_elastic(parallel: ParallelSection) -> None:
    if parallel.max_workers is None:
        return
    if parallel.max_workers < parallel.workers:
        raise Conflict("parallel.workers", "the fewest comes first, as in [2, 16].")
    if parallel.hybrid:
        raise Conflict("parallel.hybrid", "needs equal nodes, so give parallel.workers one number.")


def _check_offload(config: Config) -> None:
    parallel = config.parallel
    if parallel.offload_parameters and parallel.zero != 3:
        raise Conflict("parallel.offload_parameters", "needs parallel.zero=3.")
    if parallel.offload_optimizer == "nvme" and parallel.zero != 3:
        raise Conflict(
            "parallel.offload_optimizer", "nvme needs parallel.zero=3; cpu works on any stage."
        )
    on_nvme = "nvme" in (parallel.offload_optimizer, parallel.offload_parameters)
    if on_nvme and parallel.nvme_path is None:
        raise Conflict("parallel.nvme_path", "is required for nvme offload: a folder on each node.")
    if parallel.nvme_path is not None and not on_nvme:
        raise Conflict("parallel.nvme_path", "has no effect unless something is offloaded to nvme.")


def _check_quantization(config: Config) -> None:
    if config.model.quantize is None:
        return
    if config.lora is None:
        raise Conflict(
            "model.quantize",
            "nf4 weights cannot be trained. Keep a `lora` section (QLoRA), or set model.quantize=null.",
        )
    if config.parallel.zero == 3:
        raise Conflict(
            "model.quantize",
            "ZeRO-3 cannot shard nf4 weights. Use parallel.engine=fsdp, which can, or parallel.zero=2.",
        )


def _check_optimizer(config: Config) -> None:
    parallel = config.parallel
    sharded = parallel.engine in ("deepspeed", "megatron") or (
        parallel.engine == "fsdp" and (config.lora is None or parallel.ep > 1)
    )
    if config.train.optimizer == "adamw_8bit" and sharded:
        raise Conflict(
            "train.optimizer",
            "adamw_8bit rounds its state in blocks, which would differ with each way of sharding it. "
            "Use adamw, whose state this layout divides among the workers; or parallel.engine=ddp.",
        )
