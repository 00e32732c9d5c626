"""The config's keys, each with its type, default and meaning. docs/config.md is made from them.

The sections that have checks of their own are in the `*_section` modules.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from orchestrator.config.blind_test_section import BlindTestSection
from orchestrator.config.data_section import DataSection
from orchestrator.config.environment import without_secrets
from orchestrator.config.sweep_section import SweepSection
from orchestrator.config.tracking_section import TrackingSection
from orchestrator.config.values import (
    AutoCount,
    AutoFlag,
    Count,
    Fraction,
    Minutes,
    Name,
    Names,
    Number,
    OpenMapping,
    Positive,
    Ranks,
    Section,
    Whole,
    listed,
)
from orchestrator.config.yaml_text import typed
from trainers.storage.stores import is_uri

DEFAULT_EPOCHS = 3
# Unless they are given, these come from `model.adapter`.
INHERITED_KEYS = (
    "lora.rank", "lora.alpha", "lora.rslora", "lora.targets", "lora.modules_to_save", "train.router",
    "model.revision", "model.template_args", "model.quantize", "model.quantize_experts", "lora.dora",
    "model.special_tokens", "model.rope_scaling",
)  # fmt: skip


def _spelled_out(parallel: Any) -> Any:
    if isinstance(parallel, dict) and isinstance(workers := parallel.get("workers"), list):
        if len(workers) != 2:
            raise ValueError("takes `workers` as a number, or as [MIN, MAX]")
        fewest, most = workers
        return parallel | {"workers": fewest, "max_workers": parallel.get("max_workers") or most}
    return {"engine": "auto"} if parallel == "auto" else parallel


def _static_rope(kind: Any) -> Any:
    if kind == "dynamic":
        raise ValueError("should be yarn or linear, which do not depend on a batch's longest row")
    return kind


def _interval(value: Any) -> Any:
    words = {"auto": None, "none": "never", "off": "never", "false": "never"}
    if value is None:
        return None
    value = words.get(str(value).lower(), value)
    try:
        return (
            value
            if value in ("epoch", "never", None)
            else TypeAdapter(Count).validate_python(value)
        )
    except ValueError:
        raise ValueError("should be a number of steps, `epoch` or `never`") from None


def _location(value: Any) -> Path | str:
    if not isinstance(value, str | Path):
        raise ValueError("should be a folder or a URI")
    return str(value).rstrip("/") if is_uri(value) else Path(value)


def _folder_name(name: str) -> str:
    if not name.strip(".") or re.search(r"[/\\\x00-\x1f]", name) or len(name.encode()) > 200:
        raise ValueError("should be a folder's name, without slashes; the folder above is `output`")
    return name


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError("is not the name of an environment variable")
    return name


class RopeScaling(Section):
    type: Annotated[Literal["yarn", "linear"], BeforeValidator(_static_rope)] = "yarn"
    """How positions are stretched. YaRN keeps more of what the model does on short rows."""
    factor: Annotated[Number, Field(gt=1, le=1024)]
    """The context window grows by this factor."""


class ModelSection(Section):
    path: Name
    """The base model: a Hugging Face Hub id, a folder, or an `s3://` or `gs://` URI. The folder of a full
    fine-tune's run stands for its result. With a folder in `adapter`, the default is that adapter's base."""
    adapter: Name | None = None
    """The LoRA adapter that [training starts from](stages.md): a run, a sweep, an export or any PEFT
    adapter, as a folder, a URI or a Hub id. It decides the rank, the targets and the chat template."""
    revision: str | None = None
    """A Hub branch, tag or commit. The commit is recorded, and a resumed run uses the same one."""
    template: str | None = None
    """A chat template to use instead of the model's own: a Jinja file, `alpaca`, or the name of an ms-swift
    template."""
    template_args: OpenMapping = {}
    """Variables for the chat template, such as `{enable_thinking: false}`. They apply in training and in
    generation."""
    special_tokens: Annotated[list[Name], BeforeValidator(listed), Field(max_length=4096)] = []
    """Tokens to [add to the tokenizer](recipes.md#new-special-tokens), or that it has and the model never
    learned. With LoRA, only their rows of the embeddings and the head are trained."""
    rope_scaling: RopeScaling | None = None
    """[Extends the context window](recipes.md#a-longer-context-window), as in `{type: yarn, factor: 4}`."""
    check_end_of_turn: bool = True
    """Refuse LoRA if the model [never learned](templates.md#base-models) the token that ends a turn."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32 on CPU. On a GPU it is bfloat16, or float16 if the GPU lacks bfloat16."""
    quantize: Literal["nf4"] | None = None
    """Set it to `nf4` for QLoRA."""
    quantize_experts: bool = True
    """Whether `quantize` covers the fused experts of a mixture of experts, which transformers' own QLoRA
    leaves in 16 bits. A run that began with `false` keeps it."""


class LoraSection(Section):
    rank: Annotated[Count, Field(le=4096)] = 8
    """The adapter's rank. A higher one can learn more, and makes the adapter larger in proportion."""
    alpha: Positive = 32
    """The update is scaled by `alpha / rank`."""
    dropout: Fraction = 0
    """Dropout on the adapter's input. Above 0, the loss curve depends on the number of workers."""
    targets: Annotated[Names, Field(min_length=1)] = ["all-linear"]
    """The layers that get an adapter: `all-linear`, `attention`, `experts`, or layer names such as
    `q_proj`. Give one or a list."""
    rslora: bool = False
    """Scale the update by `alpha / sqrt(rank)` instead."""
    dora: bool = False
    """Train DoRA, which also learns the length of each weight's rows. It can help at low ranks. Its steps are
    slower, and servers need a merged export."""
    plus_ratio: Positive = 1
    """LoRA+: the B factors learn at this multiple of the learning rate. Its authors use 16."""
    modules_to_save: Names = []
    """Modules that are fully trained and saved with the adapter, such as `lm_head`."""


class TrainSection(Section):
    objective: Literal["sft", "dpo", "orpo"] = "sft"
    """`sft` learns the answers. `dpo` and `orpo` learn to [prefer](preferences.md) the chosen answer of a pair to
    the rejected one."""
    beta: Positive = 0.1
    """For DPO, a higher value keeps the model closer to where it started. For ORPO, it is the weight of the
    preference beside the loss on the chosen answer."""
    steps: Count | None = None
    """The number of optimizer steps. Give either this or `epochs`. With a constant learning rate, raising it
    makes a finished run [go on](stages.md#training-longer)."""
    epochs: Annotated[Positive, Field(le=10**6)] | None = None
    """The number of passes over the data. It is 3 if neither this nor `steps` is given."""
    global_batch: Count = 8
    """The number of rows in one optimizer step, across all workers."""
    micro_batch: AutoCount = None
    """The number of rows in one forward pass of one worker. By default raysft [chooses
    it](planning.md#how-train-uses-the-plan) to fit the memory."""
    recompute: AutoFlag = None
    """Use gradient checkpointing. By default it is on only when memory is short, and in no more layers than
    that takes."""
    lr: Annotated[Number, Field(ge=0)] = 1e-4
    """The peak learning rate. DPO and ORPO have [lower defaults](preferences.md#the-objectives)."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the learning rate falls after the warm-up. `wsd`, or warm-up-stable-decay, holds it at its peak, and
    lets it fall along a cosine only in the last `decay` of the steps."""
    decay: Annotated[Positive, Field(le=1)] = 0.1
    """For `wsd`, the share of the steps in which the learning rate falls."""
    min_lr_ratio: Fraction = 0
    """The learning rate falls to this share of its peak, and no further."""
    warmup: Annotated[Number, Field(ge=0, lt=2**32)] = 0.05
    """The length of the warm-up. A value below 1 is a share of the steps, and any other is a number of steps."""
    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    """`adamw_8bit` is bitsandbytes' AdamW, whose state takes 2 bytes for each trained weight instead of 8."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0
    """AdamW's weight decay. It does not apply to biases and norms."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """How slowly AdamW forgets past gradients, and their squares. A lower second value, such as 0.95, recovers
    sooner from a spike in the loss."""
    eps: Positive = 1e-8
    """What AdamW adds to a step's divisor. A higher value damps the steps of weights with tiny gradients."""
    max_grad_norm: Positive | None = 1
    """Gradients are clipped to this norm; `null` turns that off."""
    on_prompts: bool = False
    """Train on the prompts too, and not only on the answers. Validation still measures the answers alone."""
    neftune_alpha: Positive | None = None
    """NEFTune: adds noise of this strength to the embeddings in training, against overfitting. 5 is usual."""
    eval_every: Annotated[Count | Literal["epoch", "never"] | None, BeforeValidator(_interval)] = (
        None
    )
    """The number of steps between validations, or `epoch`. Each validation saves a checkpoint. The default is
    a fifth of the run, and at most 500. With [`never`](recipes.md#validating-each-epoch-or-never), no row
    is held out, and the last step is the result."""
    patience: Count | None = 3
    """Stop early after this many validations without a new best loss. `null` turns that off."""
    save_minutes: Minutes | None = 15
    """Also save a checkpoint when the last one is this many minutes old. `null` turns that off."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints to keep. The best one is always kept too."""
    router: bool = False
    """Train the routers of a mixture of experts, with their load-balancing loss."""
    router_balance: Annotated[Number, Field(ge=0)] | None = None
    """The weight of the load-balancing loss. The default is the model's own, or else 0.001."""


class ParallelSection(Section):
    engine: Literal["ddp", "deepspeed", "fsdp", "megatron", "auto"] = "ddp"
    """`auto`, also written `parallel: auto`, chooses the layout that fits on the fewest GPUs, starting
    from `workers`."""
    workers: Ranks = 1
    """The number of workers: one for each GPU, or any number on CPU. A range such as `[2, 16]` makes the
    run elastic. The default is the fewest that the layout allows."""
    max_workers: Ranks | None = None
    """The most workers of an elastic run. `workers: [MIN, MAX]` sets it, and an override of `workers`
    unsets it."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` uses GPUs if the cluster has any."""
    labels: dict[str, str] = {}
    """Only nodes with these Ray labels are used."""
    accelerator: Name | None = None
    """Only nodes with this GPU are used. Give Ray's name for it, such as `H100`."""
    wait_minutes: Minutes = 30
    """How long to wait for nodes that are busy or still starting, and for an object store that is down."""
    retries: Annotated[Whole, Field(ge=0)] = 3
    """How many times to retry after an infrastructure fault. The count restarts at each new checkpoint."""
    hang_minutes: Minutes = 5
    """A worker that makes no progress for this long is treated as lost."""
    check_memory: bool = True
    """Refuse a run whose memory estimate exceeds its GPUs' memory by more than 10%."""
    zero: Annotated[Whole, Field(ge=1, le=3)] | None = None
    """DeepSpeed's ZeRO stage. It is 2 unless you give it here or in `parallel.deepspeed`."""
    offload_optimizer: Literal["cpu", "nvme"] | None = None
    """DeepSpeed: where to offload the optimizer's state. `nvme` needs stage 3."""
    offload_parameters: Literal["cpu", "nvme"] | None = None
    """DeepSpeed stage 3: where to offload the parameters."""
    nvme_path: Path | None = None
    """A folder on each node's NVMe disk."""
    deepspeed: Annotated[dict[str, Any] | None, BeforeValidator(typed)] = None
    """Your own DeepSpeed JSON: a file, or its content."""
    hybrid: bool = False
    """FSDP: shard within each node and replicate across nodes."""
    tp: Ranks = 1
    """Megatron: tensor parallelism, always with sequence parallelism."""
    pp: Ranks = 1
    """Megatron: pipeline stages."""
    ep: Ranks = 1
    """FSDP and Megatron: expert parallelism. This many workers divide each layer's experts among them."""
    etp: Ranks = 1
    """Megatron: tensor parallelism within each expert. It does not work with LoRA."""
    cp: Ranks = 1
    """FSDP: context parallelism. This many workers divide each row's tokens among them. For Megatron,
    `plan` accepts it, but `train` does not."""
    layout: Annotated[str, Field(max_length=10_000)] | None = None
    """Megatron: the layers of each pipeline stage, such as `Et*22|t*21L`. By default they are divided as
    evenly as possible."""
    interleave: Ranks | None = None
    """Megatron: the number of model chunks on each pipeline rank. The default is 1, or what `layout` implies."""
    mtp: Annotated[Whole, Field(ge=0, le=64)] = 0
    """Megatron: the number of multi-token-prediction layers to train with."""
    megatron: OpenMapping = {}
    """Other arguments of ms-swift's `megatron sft`, such as `{moe_permute_fusion: true}`."""


class Config(Section):
    name: Annotated[str, AfterValidator(_folder_name)] = "run"
    """The run's name. The run is stored in `<output>/<name>`. The default is the config file's name."""
    output: Annotated[Path | str, BeforeValidator(_location)] = Path("runs")
    """Where runs are stored: a folder that all workers can reach, or an `s3://` or `gs://` URI."""
    seed: Annotated[Whole, Field(ge=0)] = 42
    """Decides the batch order, the held-out rows, the adapter's initial weights and dropout."""
    model: ModelSection
    data: DataSection
    lora: LoraSection | None = LoraSection()
    """The LoRA settings. `lora: null` trains all weights instead."""
    train: TrainSection = TrainSection()
    parallel: Annotated[ParallelSection, BeforeValidator(_spelled_out)] = ParallelSection()
    blind_test: BlindTestSection = BlindTestSection()
    sweep: SweepSection | None = None
    tracking: TrackingSection = TrackingSection()
    network: Literal["auto", "tcp", "rdma"] = "auto"
    """The transport between nodes. `tcp` turns RDMA off. `rdma` warns if NCCL uses sockets anyway."""
    env: Annotated[
        dict[Annotated[str, AfterValidator(_variable_name)], str], Field(repr=False)
    ] = {}
    """Environment variables that are set in the workers before the process group starts. Only [harmless
    values](runs.md#secrets) are recorded."""

    @property
    def paired(self) -> bool:
        """Whether each row is a chosen and a rejected answer."""
        return self.train.objective != "sft"

    @property
    def validates(self) -> bool:
        """If not, `val_loss` is that of some training rows."""
        return self.train.eval_every != "never" or bool(self.data.validation)

    def unset(self, keys: Iterable[str]) -> list[str]:
        """Those of these keys, each in a section that is there, which were not given."""
        sections = ((key, getattr(self, key.partition(".")[0])) for key in keys)
        return [
            k for k, part in sections if part and k.partition(".")[2] not in part.model_fields_set
        ]

    def recorded(self) -> dict[str, Any]:
        """As JSON, without secrets."""
        return without_secrets(self.model_dump(mode="json"))
