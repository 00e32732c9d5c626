"""The parts of a record that describe a run's inputs, its workers and its result."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field

from orchestrator.runs.documents import Part
from trainers.events import Activity
from trainers.schedule import Progress

if TYPE_CHECKING:
    from orchestrator.data.tokens.splits import Split

Stage = Literal["training", "blind_test"]


class Best(Part):
    """It also tells one of a folder's adapters from the others that it has held."""

    step: int
    val_loss: float

    @classmethod
    def of(cls, progress: Progress) -> Self:
        assert progress.best_step is not None and progress.best_val_loss is not None
        return cls(step=progress.best_step, val_loss=progress.best_val_loss)

    def __eq__(self, other: object) -> bool:
        """Fields that another release added do not count."""
        return isinstance(other, Best) and vars(self) == vars(other)


class Checksums(Part):
    """The SHA-256 of each file of the result, by name."""

    weights: dict[str, str]
    tokenizer: dict[str, str]

    @property
    def files(self) -> dict[str, str]:
        return self.weights | self.tokenizer


class Failure(Part):
    stage: Stage
    message: str


class Schedule(Part):
    steps: int
    warmup_steps: int
    eval_every: int


class RecordedModel(Part):
    path: str
    revision: str | None
    type: str | None
    fingerprint: str
    tensors: str | None = None
    tokenizer: str | None = None


class RecordedTemplate(Part):
    source: str
    arguments: dict[str, Any]
    sha256: str
    text: str


class RecordedFile(Part):
    path: str
    sha256: str


class Leaks(Part):
    count: int
    examples: list[list[str]]


class RecordedAudit(Part):
    exact_leaks: Leaks | None = None
    near_leaks: Leaks | None = None


class RecordedSplit(Part):
    rows: int
    kept: int
    tokens: int
    labelled_tokens: int
    token_sha256: str
    truncated: int
    dropped: int
    bad: int
    split_by_turn: int
    repeated: int
    longest: int
    formats: dict[str, int]
    unused_fields: dict[str, int]
    held_out: bool
    problems: list[str]
    files: list[RecordedFile]
    input_sha256: str
    preparation: int | None = None
    """The version of the rules that made its tokens. The first release numbered none."""
    audit: RecordedAudit = RecordedAudit()

    @property
    def file_hashes(self) -> tuple[str, ...]:
        return tuple(file.sha256 for file in self.files)


class RecordedData(Part):
    train: RecordedSplit
    validation: RecordedSplit
    test: RecordedSplit | None = None

    @property
    def splits(self) -> dict[str, RecordedSplit]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in named.items() if split}


class TrainingAnswers(Part):
    """What the test takes its defaults from. Kept in the record, so `eval` needs no training data."""

    longest: int
    fields: list[str]
    common_fields: list[str]

    @classmethod
    def of(cls, train: "Split") -> Self:
        counts = train.counts
        mostly_json = 2 * counts.json_answers > counts.kept
        common = [name for name, n in counts.answer_fields.items() if n == counts.json_answers]
        return cls(
            longest=counts.longest_answer,
            fields=list(counts.answer_fields),
            common_fields=common if mostly_json else [],
        )


class GitState(Part):
    commit: str
    dirty: bool


class Worker(Part):
    rank: int
    node: str | None = None
    transports: list[str] = Field(default_factory=list)
    host: str | None = None
    device: str
    gpu: bool
    memory_gib: float | None = None


class RecordedPlan(Part):
    recompute: bool
    kept_layers: int = 0


class Setup(Part):
    """What the workers really chose."""

    base_parameters: int
    trainable_parameters: int
    expert_parameters: int
    quantized_parameters: int
    lora_modules: dict[str, int]
    saved_modules: dict[str, int]
    dtype: Literal["float32", "bfloat16", "float16"]
    packed: bool
    shared_prefixes: bool
    recompute: bool


class Performance(Part):
    predicted_memory_gib: float | None = None
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    peak_memory_gib: float | None = None


class RecordedShortfall(Part):
    """A choice of micro-batch and recompute that ran out of memory."""

    micro_batch: int
    filled: bool
    recompute: bool
    kept_layers: int = 0
    doing: Activity
    fullness: float | None


class Ancestor(Part):
    """An earlier stage of training. Of an adapter from elsewhere, only the name and the hash are known."""

    name: str
    objective: str | None = None
    best: Best | None = None
    adapter_sha256: str | None = None
    """Only the latest stage has one, and only if it is the run's starting adapter."""
    token_sha256: list[str] = Field(default_factory=list)
    """Of the token files that it trained and validated on."""


class TrialOrigin(Part):
    sweep: str
    number: int
    params: dict[str, Any]
