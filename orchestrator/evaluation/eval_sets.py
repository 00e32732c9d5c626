"""The sets of prompts that base and adapter answer: the test itself, and the regression set."""

import re
from dataclasses import dataclass

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.data import cache
from orchestrator.data.preparation import prepare_test
from orchestrator.data.tokens.splits import Split
from orchestrator.errors import InputError
from orchestrator.evaluation.questions import read_questions
from orchestrator.evaluation.scoring import Question
from orchestrator.evaluation.seen import SEEN_RULES, seen_rows
from orchestrator.files import findings
from orchestrator.models.model import Model
from orchestrator.runs.names import (
    PREDICTIONS_FILE,
    REGRESSION_FILE,
)
from orchestrator.runs.tokens import SeenTokens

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
    questions: list[Question]
    """Only those that training never saw."""
    seen_rows: int
    max_new_tokens: int


def task_set(
    config: Config, model: Model, test: Split, longest_trained: int, seen: SeenTokens
) -> EvalSet:
    room = _room(config, max(longest_trained, test.counts.longest_answer))
    questions = _unseen_questions(test, model, seen)
    seen_count = test.counts.kept - len(questions)
    return EvalSet("blind test", PREDICTIONS_FILE, test, questions, seen_count, room)


def regression_set(config: Config, model: Model, seen: SeenTokens) -> EvalSet | None:
    """It is prepared as if it were `data.test`, and what that has to say is readdressed."""
    if not config.blind_test.regression:
        return None
    data = config.data.model_copy(update={"test": config.blind_test.regression})
    with events.reworded(_readdressed):
        try:
            split = prepare_test(config.model_copy(update={"data": data}), model)
        except InputError as error:
            raise InputError(_readdressed(str(error))) from None
        assert split is not None
        questions = _unseen_questions(split, model, seen)
    room = _room(config, max(SHORTEST_GENERAL_ANSWER, split.counts.longest_answer))
    seen_count = split.counts.kept - len(questions)
    return EvalSet("regression set", REGRESSION_FILE, split, questions, seen_count, room)


def _unseen_questions(split: Split, model: Model, seen: SeenTokens) -> list[Question]:
    questions = read_questions(split, model.template)
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in seen]
    key = cache.key_of("seen", SEEN_RULES, split.key, stamps)
    if (rows := findings.recall(key)) is None:
        findings.remember(key, rows := seen_rows(split.tokens, seen, model.template))
    if rows:
        examples = ", ".join(questions[row].source for row in rows[:MOST_EXAMPLES])
        left = len(questions) - len(rows)
        outcome = (
            f"Only the other {left:,} are scored."
            if left
            else "None is left to score, so there will be no verdict. Give rows with new prompts."
        )
        events.warn(
            f"test: {len(rows):,} of {len(questions):,} rows have a prompt that is in the training "
            f"or validation rows ({examples}{', ...' * (len(rows) > MOST_EXAMPLES)}). {outcome}"
        )
    left_out = set(rows)
    return [question for question in questions if question.row not in left_out]


def _room(config: Config, longest: int) -> int:
    return config.blind_test.max_new_tokens or int(longest * (1 + SPARE_SHARE)) + SPARE_TOKENS


def _readdressed(message: str) -> str:
    return re.sub(r"^(data\.)?test\b", "blind_test.regression", message)
