"""What happened to a split's rows."""

from dataclasses import dataclass, field

MOST_PROBLEMS, MOST_NAMES = 1000, 1000
# These describe a token file, and are counted as it is written. The rest describe the input.
WRITTEN = (
    "kept", "tokens", "labelled_tokens", "split_by_turn", "repeated",
    "longest", "longest_answer", "highest_token",
)  # fmt: skip
SUMS = ("rows", "truncated", "dropped", "bad", "lost_labels", "json_answers")
TALLIES = ("answer_fields", "formats", "unused_fields", "remarks", "dropped_lengths")


@dataclass
class Counts:
    rows: int = 0
    kept: int = 0
    tokens: int = 0
    labelled_tokens: int = 0
    token_sha256: str = ""
    truncated: int = 0
    dropped: int = 0
    """Too long, or left with no label."""
    bad: int = 0
    split_by_turn: int = 0
    repeated: int = 0
    """Copies that weights added. They count as kept."""
    lost_labels: int = 0
    """Labelled tokens that were truncated or dropped."""
    longest: int = 0
    longest_answer: int = 0
    highest_token: int = 0
    json_answers: int = 0
    answer_fields: dict[str, int] = field(default_factory=dict)
    formats: dict[str, int] = field(default_factory=dict)
    unused_fields: dict[str, int] = field(default_factory=dict)
    remarks: dict[str, int] = field(default_factory=dict)
    """What the user should know, with the number of rows that each is about."""
    dropped_lengths: dict[str, int] = field(default_factory=dict)
    """How many dropped rows had each length."""
    paired: bool = False
    """Whether its rows were read as preference pairs."""
    problems: list[tuple[int, int, int, str]] = field(default_factory=list)
    """File index, line, item and cause of each bad row, up to a limit."""
    notes: list[tuple[int, str]] = field(default_factory=list)
    """File index, and what its reader made of it."""

    def add(self, later: "Counts") -> None:
        for name in SUMS:
            setattr(self, name, getattr(self, name) + getattr(later, name))
        for name in TALLIES:
            mine = getattr(self, name)
            for key, number in getattr(later, name).items():
                if key in mine or len(mine) < MOST_NAMES or name == "dropped_lengths":
                    mine[key] = mine.get(key, 0) + number
        self.problems += later.problems[: MOST_PROBLEMS - len(self.problems)]


def tally(counter: dict[str, int], key: str) -> None:
    counter[key] = counter.get(key, 0) + 1
