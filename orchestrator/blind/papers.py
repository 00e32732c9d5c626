"""The sets of prompts that base and adapter answer: the test itself, and the regression set."""

import re
from dataclasses import dataclass

from orchestrator.blind.questions import read_questions
from orchestrator.blind.scoring import Question
from orchestrator.config.schema import Config
from orchestrator.data.preparation import prepare_test
from orchestrator.data.splits import Split
from orchestrator.errors import InputError
from orchestrator.model import Model
from orchestrator.run.names import (
    PREDICTIONS_FILE,
    REGRESSION_FILE,
)
from orchestrator.terminal import Terminal

SPARE_SHARE, SPARE_TOKENS = 0.25, 16
# A base model gives even a one-word answer in a sentence or two.
SHORTEST_GENERAL_ANSWER = 96


@dataclass(frozen=True)
class Paper:
    title: str
    file: str
    """Where its answers go."""
    split: Split
    questions: list[Question]
    max_new_tokens: int


def task_paper(config: Config, model: Model, test: Split, longest_trained: int) -> Paper:
    room = _room(config, max(longest_trained, test.counts.longest_answer))
    return Paper("blind test", PREDICTIONS_FILE, test, read_questions(test, model.template), room)


def regression_paper(config: Config, model: Model, terminal: Terminal) -> Paper | None:
    """It is prepared as if it were `data.test`, and what that has to say is readdressed."""
    if not config.blind_test.regression:
        return None
    data = config.data.model_copy(update={"test": config.blind_test.regression})
    try:
        split = prepare_test(config.model_copy(update={"data": data}), model, _Relay(terminal))
    except InputError as error:
        raise InputError(_readdressed(str(error))) from None
    assert split is not None
    room = _room(config, max(SHORTEST_GENERAL_ANSWER, split.counts.longest_answer))
    questions = read_questions(split, model.template)
    return Paper("regression set", REGRESSION_FILE, split, questions, room)


def _room(config: Config, longest: int) -> int:
    return config.blind_test.max_new_tokens or int(longest * (1 + SPARE_SHARE)) + SPARE_TOKENS


def _readdressed(message: str) -> str:
    return re.sub(r"^(data\.)?test\b", "blind_test.regression", message)


class _Relay(Terminal):
    def __init__(self, terminal: Terminal) -> None:
        vars(self).update(vars(terminal))

    def say(self, text: str, style: str = "") -> None:
        super().say(_readdressed(text), style)

    def warn(self, text: str) -> None:
        super().warn(_readdressed(text))
