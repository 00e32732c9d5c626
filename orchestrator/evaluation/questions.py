"""The rows of a prepared test split, as they are scored."""

from orchestrator.data.readers.records import place
from orchestrator.data.schemas.conversations import conversation_of
from orchestrator.data.tokens.splits import Split
from orchestrator.evaluation.predictions import Example
from orchestrator.templates.chat_template import ChatTemplate
from trainers.batching.tokens import TokenFile


def read_questions(test: Split, template: ChatTemplate) -> list[Example]:
    tokens = TokenFile(test.tokens)
    examples = []
    for row, (file, record) in enumerate(test.records(range(tokens.rows))):
        value = record.value()
        conversation = conversation_of(value, for_test=True, layout=file.layout)
        reference = conversation.answer["content"] if conversation.answer else None
        if conversation.answer and conversation.answer.get("tool_calls"):
            sequence = tokens.sequence(row)
            reference = template.decode(sequence.input_ids[sequence.labelled][:-1])
        examples.append(
            Example(
                place(file.path, record.line, record.item),
                value if isinstance(value, dict) else {"messages": value},
                conversation.prompt,
                reference,
                conversation.gold,
                row,
            )
        )
    return examples
