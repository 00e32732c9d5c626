"""Every config key, with its type, default and meaning. docs/config.md is generated from this."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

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
)
from orchestrator.config.yaml_text import typed
from trainers.storage.stores import is_uri

DEFAULT_EPOCHS = 3


def _spelled_out(parallel: Any) -> Any:
    if isinstance(parallel, dict) and isinstance(workers := parallel.get("workers"), list):
        if len(workers) != 2:
            raise ValueError("takes `workers` as a number, or as [MIN, MAX]")
        return {
            **parallel,
            "workers": workers[0],
            "max_workers": parallel.get("max_workers") or workers[1],
        }
    return {"engine": "auto"} if parallel == "auto" else parallel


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


class ModelSection(Section):
    path: Name
    """A hub id, a folder, or an `s3://` or `gs://` URI."""
    revision: str | None = None
    """A hub branch, tag or commit. The commit is recorded, and a resume keeps to it."""
    template: str | None = None
    """A Jinja file or the name of an ms-swift template, in place of the model's own."""
    template_args: OpenMapping = {}
    """Passed to the template, in training and generation alike: `{enable_thinking: false}`."""
    check_end_of_turn: bool = True
    """Refuse LoRA where the model [never learned](templates.md#base-models) the token that ends a turn."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32 on CPU; on GPU bfloat16, or float16 where that is missing."""
    quantize: Literal["nf4"] | None = None
    """`nf4` for QLoRA."""


class LoraSection(Section):
    rank: Annotated[Count, Field(le=4096)] = 8
    """The adapter's rank."""
    alpha: Positive = 32
    """The update is scaled by `alpha / rank`."""
    dropout: Fraction = 0
    """On the adapter's input. Above 0, the curve depends on the number of workers."""
    targets: Annotated[Names, Field(min_length=1)] = ["all-linear"]
    """`all-linear`, `attention`, `experts`, or layer names such as `q_proj`; one or a list."""
    rslora: bool = False
    """Scale by `alpha / sqrt(rank)`."""
    modules_to_save: Names = []
    """Modules that are trained whole and saved with the adapter, such as `lm_head`."""


class TrainSection(Section):
    steps: Count | None = None
    """Optimizer steps. Give this or `epochs`."""
    epochs: Annotated[Positive, Field(le=10**6)] | None = None
    """Passes over the data; 3 if neither this nor `steps` is given."""
    global_batch: Count = 8
    """Rows in a step, over all workers."""
    micro_batch: AutoCount = None
    """Rows in one forward pass of one worker. By default, as many as fit and help."""
    recompute: AutoFlag = None
    """Recompute activations in backward. By default, only when memory is short."""
    lr: Annotated[Number, Field(ge=0)] = 1e-4
    """The peak learning rate."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """After the warm-up."""
    warmup: Annotated[Number, Field(ge=0, lt=2**32)] = 0.05
    """Below 1, a share of the steps; otherwise a number of steps."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0
    """AdamW's; biases and norms are exempt."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's."""
    eps: Positive = 1e-8
    """AdamW's."""
    max_grad_norm: Positive | None = 1
    """Gradients are clipped to this norm; `null` turns that off."""
    eval_every: AutoCount = None
    """Steps between validations, each with a checkpoint. By default a fifth of the run, at most 500."""
    patience: Count | None = 3
    """Stop after this many validations without a new best; `null` turns that off."""
    save_minutes: Minutes | None = 15
    """A checkpoint is also taken when the last is this old; `null` turns that off."""
    keep_checkpoints: Count = 2
    """The newest that are kept, beside the best."""
    router: bool = False
    """Train a mixture of experts' routers, with their balancing loss."""
    router_balance: Annotated[Number, Field(ge=0)] | None = None
    """That loss's weight. By default the model's own, or 0.001."""


class ParallelSection(Section):
    engine: Literal["ddp", "deepspeed", "fsdp", "megatron", "auto"] = "ddp"
    """`auto`, or just `parallel: auto`, takes the fewest GPUs that fit, from `workers` upwards."""
    workers: Ranks = 1
    """One for each GPU; on CPU, any number; `[2, 16]` is elastic. Megatron's default is the fewest."""
    max_workers: Ranks | None = None
    """Of an elastic run. `workers: [MIN, MAX]` sets it; an override of `workers` unsets it."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` takes GPUs when the cluster has any."""
    labels: dict[str, str] = {}
    """Only nodes with these Ray labels are used."""
    accelerator: Name | None = None
    """Only nodes with this GPU, by Ray's name for it, such as `H100`."""
    wait_minutes: Minutes = 30
    """How long to wait for nodes that are busy or yet to start, and for a store that is down."""
    retries: Annotated[Whole, Field(ge=0)] = 3
    """Faults of the machine that are tried again, counted since the last checkpoint."""
    hang_minutes: Minutes = 5
    """A rank that stands still this long is taken for lost."""
    check_memory: bool = True
    """Refuse a run whose estimate is over a tenth more than its GPUs hold."""
    zero: Annotated[Whole, Field(ge=1, le=3)] | None = None
    """DeepSpeed's stage; 2 unless given here or in `deepspeed`."""
    offload_optimizer: Literal["cpu", "nvme"] | None = None
    """DeepSpeed: where the optimizer's state lives. `nvme` needs stage 3."""
    offload_parameters: Literal["cpu", "nvme"] | None = None
    """DeepSpeed stage 3: where the parameters live."""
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
    """Megatron: expert parallelism."""
    etp: Ranks = 1
    """Megatron: tensor parallelism within each expert; not with LoRA."""
    cp: Ranks = 1
    """Megatron: context parallelism, for `plan` only."""
    layout: Annotated[str, Field(max_length=10_000)] | None = None
    """Megatron: the layers of each stage, such as `Et*22|t*21L`. By default, as even as can be."""
    interleave: Ranks | None = None
    """Megatron: chunks on each pipeline rank. By default 1, or as `layout` has it."""
    mtp: Annotated[Whole, Field(ge=0, le=64)] = 0
    """Megatron: multi-token-prediction layers to train with."""
    megatron: OpenMapping = {}
    """Other arguments of ms-swift's `megatron sft`, such as `{moe_permute_fusion: true}`."""


class Config(Section):
    name: Annotated[str, AfterValidator(_folder_name)] = "run"
    """The run lives in `<output>/<name>`. By default, the config file's name."""
    output: Annotated[Path | str, BeforeValidator(_location)] = Path("runs")
    """A folder that all workers can reach, or an `s3://` or `gs://` URI."""
    seed: Annotated[Whole, Field(ge=0)] = 42
    """Decides batch order, the held-out rows, the adapter's first values and dropout."""
    model: ModelSection
    data: DataSection
    lora: LoraSection | None = LoraSection()
    """`null` trains all weights."""
    train: TrainSection = TrainSection()
    parallel: Annotated[ParallelSection, BeforeValidator(_spelled_out)] = ParallelSection()
    blind_test: BlindTestSection = BlindTestSection()
    sweep: SweepSection | None = None
    tracking: TrackingSection = TrackingSection()
    network: Literal["auto", "tcp", "rdma"] = "auto"
    """Between nodes. `tcp` turns RDMA off; `rdma` warns if NCCL takes sockets all the same."""
    env: Annotated[
        dict[Annotated[str, AfterValidator(_variable_name)], str], Field(repr=False)
    ] = {}
    """Set in the workers before the process group starts. Only [harmless values](runs.md#secrets) are recorded."""

    def recorded(self) -> dict[str, Any]:
        """As JSON, without secrets."""
        return without_secrets(self.model_dump(mode="json"))
