"""What the driver asks of the workers. Plain data: importing this needs no torch."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

Schedule = Literal["cosine", "linear", "constant", "wsd"]
Offload = Literal["cpu", "nvme"]

# The driver's memory estimate counts these.
DEEPSPEED_BUCKET = 50_000_000
"""In elements. DeepSpeed's own default reserves 2 GB whatever the model."""
LARGE_LAYER = 10**9
"""In elements. ZeRO-3 holds four layers when it prefetches, so it does not prefetch larger ones."""
UNPACKED_AT_ONCE = 2**26
"""Weights of quantized experts. They pass through float32."""
DELTA_RULE_CHUNK = 64
"""The gated delta rule works on this many tokens at a time."""
MOST_GROUPS = 1023
"""Of one grouped product on a GPU. Each expert is a group for each adapter that shares the pass."""
PREFILL_TOKENS = 4096
"""More of a batch's prompts in one pass would make it no faster."""


def logits_per_chunk(*, on_gpu: bool) -> int:
    """A GPU needs a thousand tokens at once to be kept busy by the head's products."""
    return 2**28 if on_gpu else 2**24


@dataclass(frozen=True)
class ModelSpec:
    folder: Path
    """On the driver. A node that lacks it downloads `hub_id` at `revision`, or `uri`."""
    hub_id: str | None = None
    revision: str | None = None
    dtype: str = "auto"
    quantize: str | None = None
    trust_remote_code: bool = False
    uri: str | None = None
    quantize_experts: bool = True
    vocabulary: int | None = None
    """The rows that its token tables must have, for a tokenizer that was given more."""
    rope_scaling: tuple[str, float] | None = None
    """A type and a factor."""

    @property
    def origin(self) -> str | None:
        """Where it is downloaded from."""
        return self.hub_id or self.uri


@dataclass(frozen=True)
class LoraSpec:
    """An adapter whose targets are resolved to name suffixes that select exactly them."""

    rank: int
    alpha: float
    modules: tuple[str, ...]
    expert_parameters: tuple[str, ...] = ()
    saved_modules: tuple[str, ...] = ()
    dropout: float = 0.0
    rslora: bool = False
    dora: bool = False
    plus_ratio: float = 1.0
    """LoRA+: the B factors' learning rate over the A factors'."""
    tokens: tuple[int, ...] = ()
    token_tables: tuple[str, ...] = ()
    """The embeddings and an untied head, by the ends of their names, whose rows for `tokens` are trained."""


@dataclass(frozen=True)
class MegatronSpec:
    tp: int
    pp: int
    ep: int
    etp: int
    stages: str
    """The pipeline layout string."""
    mtp: int
    targets: tuple[str, ...]
    """For LoRA, by Megatron's names."""
    options: dict[str, Any]


@dataclass(frozen=True)
class EngineSpec:
    name: str = "ddp"
    zero: int | None = None
    offload_optimizer: Offload | None = None
    offload_parameters: Offload | None = None
    nvme_path: Path | None = None
    deepspeed_options: dict[str, Any] = field(default_factory=dict)
    hybrid: bool = False
    ep: int = 1
    cp: int = 1
    """These two are FSDP2's."""
    megatron: MegatronSpec | None = None
    stages: tuple[int, ...] = ()
    """For `pipeline`, which only answers: the number of layers on each rank of a copy."""


@dataclass(frozen=True)
class OptimizerSpec:
    lr: float
    schedule: Schedule = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    max_grad_norm: float | None = 1.0
    min_lr_ratio: float = 0.0
    decay_steps: int = 0
    """For `wsd`."""
    eight_bit: bool = False


@dataclass(frozen=True)
class ObjectiveSpec:
    name: str = "sft"
    """A module of `trainers.objectives`."""
    options: dict[str, Any] = field(default_factory=dict)
    """The arguments of that module's `OBJECTIVE`."""


@dataclass(frozen=True)
class MicroBatchLimit:
    """Either bound may be None. What cannot be divided always fits: a sequence, or a whole row."""

    sequences: int | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class TrainJob:
    model: ModelSpec
    engine: EngineSpec
    lora: LoraSpec | None
    optimizer: OptimizerSpec
    seed: int
    train_tokens: Path
    validation_tokens: Path
    staging: Path
    """Checkpoints are written here. Only the driver publishes them."""
    steps: int
    global_batch: int
    eval_every: int
    patience: int | None = None
    save_seconds: float | None = None
    """The longest time between checkpoints, whatever the validations."""
    micro_batch: MicroBatchLimit = field(default_factory=MicroBatchLimit)
    recompute: bool = False
    kept_layers: int = 0
    """So many of the last layers are not recomputed, unless the job shares a pass."""
    train_router: bool = False
    router_balance: float | None = None
    on_prompts: bool = False
    """Whether every token of a training row counts in the loss."""
    neftune_alpha: float | None = None
    start: Path | None = None
    """An adapter of `lora`'s shape, whose values training starts from."""
    reference: Path | None = None
    """The `Referenced` lines that the run has stored."""
    reference_key: str = ""
    """Of all that decides them: the tokens, the base and the starting adapter."""
    from_checkpoint: Path | None = None
    until_step: int | None = None
    base_validation: dict[str, Any] | None = None
    """Step 0's line of metrics, if another job has measured it on the same base and rows."""
    label: str = ""
    """The run's name, for monitoring."""
    objective: ObjectiveSpec = field(default_factory=ObjectiveSpec)
    tells_row_losses: bool = False
    """Whether each validation also gives each row's loss, for trials to be compared by."""
    rung_rows: range = range(0)
    """Places in `validation_order` whose rows are scored at `until_step`. That is no validation."""
    averaged_steps: tuple[int, ...] = ()
    """If any, those rows are scored by the mean of the adapter's weights after these steps."""


@dataclass(frozen=True)
class SharedJob:
    """Jobs whose adapters take their steps in one pass over the base. See `shared_part`."""

    members: tuple[TrainJob, ...]

    @property
    def engine(self) -> EngineSpec:
        return self.members[0].engine


def shared_part(job: TrainJob) -> TrainJob:
    """The job without what each member of a `SharedJob` may have for itself.

    That includes the paths of the tokens and of the starting adapter, but not what they hold.
    """
    return replace(
        job,
        lora=job.lora and replace(job.lora, rank=0, alpha=0, rslora=False),
        optimizer=OptimizerSpec(0, eight_bit=job.optimizer.eight_bit),
        train_tokens=Path(),
        validation_tokens=Path(),
        staging=Path(),
        steps=0,
        eval_every=0,
        kept_layers=0,
        patience=None,
        save_seconds=None,
        start=None,
        reference=None,
        from_checkpoint=None,
        until_step=None,
        base_validation=None,
        label="",
        rung_rows=range(0),
        averaged_steps=(),
    )


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class AnswerJob:
    model: ModelSpec
    engine: EngineSpec
    adapter: Path | None
    prompts: Path
    """A row has a sequence for each reference, whose loss is taken too; or the prompt alone."""
    stop_tokens: tuple[int, ...]
    max_new_tokens: int
    batch: int
    """Prompts that a copy of the model answers at once."""
    prefill_tokens: int = PREFILL_TOKENS
    """Prompts are read in chunks of this many tokens, over all rows."""
    larger_batches: tuple[tuple[int, int], ...] = ()
    """For prompts up to a length, another batch."""
    sampling: Sampling = Sampling()
    """A row's draws depend on the seed and on the `line` that the file gives it, and on nothing else."""


@dataclass(frozen=True)
class CollectiveJob:
    """Times collectives, and needs no model."""

    scopes: dict[str, list[int]]
    """Groups of ranks, by name."""
    sizes: list[int]
    rounds: int


Job = TrainJob | SharedJob | AnswerJob


def members_of(job: Job) -> tuple[TrainJob | AnswerJob, ...]:
    return job.members if isinstance(job, SharedJob) else (job,)
