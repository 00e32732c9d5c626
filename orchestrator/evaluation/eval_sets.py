"""The sets of prompts that base and adapter answer: the test itself, and the regression set."""

import re
from dataclasses import dataclass

import numpy as np

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.data import cache
from orchestrator.data.preparation import prepare_test
from orchestrator.data.readers.records import place
from orchestrator.data.schemas.conversations import conversation_of
from orchestrator.data.tokens.splits import Split
from orchestrator.errors import InputError
from orchestrator.evaluation.contamination import RULES_VERSION, seen_rows
from orchestrator.evaluation.metrics import REGRESSION, TEST
from orchestrator.evaluation.predictions import Example
from orchestrator.files import findings
from orchestrator.models.model import Model
from orchestrator.runs.names import PREDICTIONS_FILE, REGRESSION_FILE
from orchestrator.runs.tokens import SeenTokens
from orchestrator.templates.chat_template import ChatTemplate
from trainers.batching.tokens import TokenFile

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

    @property
    def seen_rows(self) -> int:
        return self.split.counts.kept - len(self.examples)

    def prompts(self, examples: list[Example]) -> list[np.ndarray]:
        file = TokenFile(self.split.tokens)
        return [file.sequence(example.row).prompt() for example in examples]


def task_set(
    config: Config, model: Model, test: Split, longest_trained: int, seen: SeenTokens
) -> EvalSet:
    limit = _max_new_tokens(config, max(longest_trained, test.counts.longest_answer))
    return EvalSet(TEST, PREDICTIONS_FILE, test, _unseen_examples(test, model, seen), limit)


def regression_set(config: Config, model: Model, seen: SeenTokens) -> EvalSet | None:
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
        examples = _unseen_examples(split, model, seen)
    limit = _max_new_tokens(config, max(SHORTEST_GENERAL_ANSWER, split.counts.longest_answer))
    return EvalSet(REGRESSION, REGRESSION_FILE, split, examples, limit)


def read_examples(test: Split, template: ChatTemplate) -> list[Example]:
    tokens, examples = TokenFile(test.tokens), []
    for row, (file, record) in enumerate(test.records(range(tokens.rows))):
        value = record.value()
        conversation = conversation_of(value, for_test=True, layout=file.layout)
        reference = conversation.answer["content"] if conversation.answer else None
        if conversation.answer and conversation.answer.get("tool_calls"):
            sequence = tokens.sequence(row)
            reference = template.decode(sequence.input_ids[sequence.labelled][:-1])
        source = place(file.path, record.line, record.item)
        raw = value if isinstance(value, dict) else {"messages": value}
        examples.append(
            Example(source, raw, conversation.prompt, reference, conversation.gold, row)
        )
    return examples


def _unseen_examples(split: Split, model: Model, seen: SeenTokens) -> list[Example]:
    examples = read_examples(split, model.template)
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in seen]
    key = cache.key_of("seen", RULES_VERSION, split.key, stamps)
    if (rows := findings.recall(key)) is None:
        findings.remember(key, rows := seen_rows(split.tokens, seen, model.template))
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
    return [example for example in examples if example.row not in left_out]


def _max_new_tokens(config: Config, longest: int) -> int:
    return config.blind_test.max_new_tokens or int(longest * (1 + SPARE_SHARE)) + SPARE_TOKENS


def _reworded(message: str) -> str:
    return re.sub(r"^(data\.)?test\b", "blind_test.regression", message)
