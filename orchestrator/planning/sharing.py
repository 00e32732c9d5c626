"""How many of a sweep's trials take their steps in one pass over the base. Pure."""

from dataclasses import replace

from orchestrator.config.schema import Config
from orchestrator.planning.hardware import FLOAT32
from orchestrator.planning.plan import COMFORTABLE_SHARE, Plan, enough_tokens
from orchestrator.planning.shape import ModelShape
from trainers.job import MOST_GROUPS

# Each trial that runs has a process on the driver's node.
MOST_BY_DEFAULT = 8
# With this many multiplications in a layer, a CPU's time goes to them, and no longer to calling them.
BUSY_CPU = 10**9
# Weights, two moments, and gradients: their sum, a micro-batch's in pieces, and those joined.
BYTES_PER_PARAMETER = 6 * FLOAT32


def obstacle_to_sharing(config: Config, shape: ModelShape) -> str | None:
    if (lora := config.lora) is None:
        return "a full fine-tune has no frozen base"
    experts = [matrix for matrix in shape.matrices if matrix.routed and matrix.adapted]
    obstacles = {
        "Megatron holds one adapter": config.parallel.engine == "megatron",
        "each trains whole modules": lora.modules_to_save or config.train.router,
        "each trains the rows of special tokens": config.model.special_tokens,
        "a shared pass has only plain LoRA": lora.dora or lora.plus_ratio != 1,
        "a shared pass has only plain AdamW": config.train.optimizer != "adamw",
        "a shared pass has no NEFTune": config.train.neftune_alpha,
        "each needs its own loss scale in float16": config.model.dtype == "float16",
        "their optimizers are offloaded": config.parallel.offload_optimizer,
        "this model's experts are separate layers": any(m.copies == 1 for m in experts),
        "their dropout would differ from a run's alone": shape.drops_out
        or (experts and lora.dropout),
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def trials_per_pass(plan: Plan, mean_length: float, asked: int | None) -> int:
    """As many as fit, each with the micro-batch that it has alone. Unless `asked`, as many as help."""
    work = plan.work
    if obstacle_to_sharing(work.config, work.shape):
        return 1
    most = asked or MOST_BY_DEFAULT
    # A sharded base is gathered less often, however full a pass is.
    if not asked and work.shards == 1:
        tokens = min(work.tokens, work.local_batch * mean_length)
        most = min(most, int(enough_tokens(plan.hardware) / tokens))
        if not plan.hardware.on_gpu:
            layer = work.shape.active_parameters / len(work.shape.layers)
            most = min(most, int(BUSY_CPU / (layer * tokens)))
    if plan.hardware.on_gpu and any(m.routed and m.adapted for m in work.shape.matrices):
        most = min(most, MOST_GROUPS // work.shape.experts)
    return next((trials for trials in range(most, 1, -1) if _fits(plan, trials)), 1)


def shared_peak_bytes(plan: Plan, trials: int) -> float:
    """The adapters are whole on every rank, on top of what the plan counts for one."""
    wider = replace(plan, work=replace(plan.work, rows=trials * plan.work.rows, kept_layers=0))
    return wider.peak_bytes + trials * plan.work.trained_parameters * BYTES_PER_PARAMETER


def _fits(plan: Plan, trials: int) -> bool:
    usable = plan.hardware.usable_bytes
    return usable is None or shared_peak_bytes(plan, trials) <= COMFORTABLE_SHARE * usable
