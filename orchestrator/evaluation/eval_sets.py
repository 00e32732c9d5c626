"""The sets of prompts that base and adapter answer: the test itself, and the regression set."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.data import cache
from orchestrator.data.preparation import prepare_test
from orchestrator.data.tokens.splits import Split
from orchestrator.errors import InputError
from orchestrator.evaluation.contamination import RULES_VERSION, seen_rows
from orchestrator.evaluation.examples import by_prompt, read_examples, write_tokens
from orchestrator.evaluation.metrics import REGRESSION, TEST
from orchestrator.evaluation.predictions import Example
from orchestrator.evaluation.tasks import Task
from orchestrator.files import findings
from orchestrator.models.model import Model
from orchestrator.runs.names import PREDICTIONS_FILE, REGRESSION_FILE

SPARE_SHARE, SPARE_TOKENS = 0.25, 16
# A base model gives even a one-word answer in a sentence or two.
SHORTEST_GENERAL_ANSWER = 96
MOST_EXAMPLES = 3


@dataclass(frozen=True)
class EvalSet:
    title: str
    file: str
    """Where its answers go."""
    split: Split
    examples: list[Example]
    """Only those that training never saw."""
    max_new_tokens: int
    seen_rows: int = 0

    @cached_property
    def task(self) -> Task:
        """The text between tool calls is free, and so are general prompts' answers."""
        if self.title != TEST or any(example.calls_a_tool for example in self.examples):
            return Task()
        return Task.of([one.reference for one in self.examples if one.reference and not one.gold])


def task_set(
    config: Config, model: Model, test: Split, longest_trained: int, seen: Sequence[Path] | None
) -> EvalSet:
    examples, left_out = _unseen_examples(test, model, seen)
    lengths = (int(s.labelled.sum()) for example in examples for s in example.sequences)
    limit = max_new_tokens(config, max(longest_trained, test.counts.longest_answer, *lengths))
    return EvalSet(TEST, PREDICTIONS_FILE, test, examples, limit, left_out)


def regression_set(config: Config, model: Model, seen: Sequence[Path]) -> EvalSet | None:
    """It is prepared as if it were `data.test`, and what that has to say is reworded."""
    if not config.blind_test.regression:
        return None
    data = config.data.model_copy(update={"test": config.blind_test.regression})
    with events.reworded(_reworded):
        try:
            split = prepare_test(config.model_copy(update={"data": data}), model)
        except InputError as error:
            raise InputError(_reworded(str(error))) from None
        assert split is not None
        examples, left_out = _unseen_examples(split, model, seen)
    examples = list(map(without_references, examples))
    limit = max_new_tokens(config, max(SHORTEST_GENERAL_ANSWER, split.counts.longest_answer))
    return EvalSet(REGRESSION, REGRESSION_FILE, split, examples, limit, left_out)


def without_references(example: Example) -> Example:
    """As far as the workers know, so that they take no loss."""
    prompt = example.sequences[0].head(len(example.prompt_tokens))
    return replace(example, sequences=(prompt,), rejected=None)


def _unseen_examples(
    split: Split, model: Model, seen: Sequence[Path] | None
) -> tuple[list[Example], int]:
    """With the number of rows of which none is left."""
    examples = by_prompt(read_examples(split, model.template, model.positions))
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in seen or ()]
    key = cache.key_of("seen", RULES_VERSION, split.key, stamps)
    if (rows := findings.recall(key) if seen else []) is None:
        with tempfile.TemporaryDirectory() as folder:
            firsts = [replace(one, sequences=one.sequences[:1], rejected=None) for one in examples]
            tokens = write_tokens(Path(folder, "test.arrow"), firsts)
            findings.remember(key, rows := seen_rows(tokens, seen or (), model.template))
    if rows:
        named = ", ".join(examples[row].source for row in rows[:MOST_EXAMPLES])
        left = len(examples) - len(rows)
        outcome = (
            f"Only the other {left:,} are scored."
            if left
            else "None is left to score, so there will be no verdict. Give rows with new prompts."
        )
        events.warn(
            f"test: {len(rows):,} of {len(examples):,} rows have a prompt that is in the training "
            f"or validation rows ({named}{', ...' * (len(rows) > MOST_EXAMPLES)}). {outcome}"
        )
    left_out = set(rows)
    unseen = [example for place, example in enumerate(examples) if place not in left_out]
    return unseen, len({one.row for one in examples} - {one.row for one in unseen})


def max_new_tokens(config: Config, longest: int) -> int:
    return config.blind_test.max_new_tokens or int(longest * (1 + SPARE_SHARE)) + SPARE_TOKENS


def _reworded(message: str) -> str:
    return re.sub(r"^(data\.)?test\b", "blind_test.regression", message)
