"""The rows of a prepared test split, as they are scored."""

from orchestrator.blind.scoring import Question
from orchestrator.data.conversations import conversation_of
from orchestrator.data.reading import read_records
from orchestrator.data.splits import Split
from orchestrator.data.template import ChatTemplate
from trainers.tokens import TokenFile


def read_questions(test: Split, template: ChatTemplate) -> list[Question]:
    file = TokenFile(test.tokens)
    rows = {file.origin(row): row for row in range(file.rows)}
    questions = []
    for index, path in enumerate(test.sources):
        for line, record in read_records(path):
            if (row := rows.get((index, line))) is None:
                continue
            conversation = conversation_of(record, for_test=True)
            reference = conversation.answer["content"] if conversation.answer else None
            if conversation.answer and conversation.answer.get("tool_calls"):
                sequence = file.sequence(row)
                reference = template.decode(sequence.input_ids[sequence.labelled][:-1])
            questions.append(
                Question(
                    f"{path}:{line}", record, conversation.prompt, reference, conversation.gold
                )
            )
    return questions
