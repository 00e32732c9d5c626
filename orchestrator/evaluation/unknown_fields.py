"""Gold keys that name no field of the answers. Scored as they stand, they would fail every row."""

from collections.abc import Collection, Iterable, Sequence

from orchestrator import events
from orchestrator.errors import InputError
from orchestrator.evaluation.predictions import Example, ScoringContext
from orchestrator.templates.replies import first_json_object


def unknown_keys(
    examples: Sequence[Example], context: ScoringContext, trained: Collection[str]
) -> list[str]:
    """Those that have no rule, and are fields of neither the training answers nor the test's."""
    keys = dict.fromkeys(key for example in examples for key in example.expected_fields)
    for key in sorted(context.rules.keys() - keys.keys()) if examples else ():
        events.warn(f"blind_test.fields.{key} is ignored: no test row expects it.")
    known = {*trained, *_fields_of(example.reference or "" for example in examples)}
    unknown = []
    for key in keys:
        if (name := context.answer_field(key)) in known:
            continue
        lack = f"The test expects the field {name!r}, which no training answer has."
        if not trained:
            events.warn(f"{lack} None of them is a JSON object.")
        elif key in context.rules:
            raise InputError(f"blind_test.fields.{key}: {lack} They have {', '.join(trained)}.")
        else:
            unknown.append(key)
            events.warn(
                f"{lack} Unless a model gives it, it is not scored. If it describes another field, "
                f"say so: blind_test.fields.{key}.contained_in=FIELD, or .equals=FIELD."
            )
    return unknown


def never_given(keys: Sequence[str], answers: Iterable[str]) -> list[str]:
    """A prompt may ask for a field that training never had, and then an answer shows it."""
    given = _fields_of(answers) if keys else set()
    return [key for key in keys if key not in given]


def _fields_of(answers: Iterable[str]) -> set[str]:
    return {name for answer in answers for name in first_json_object(answer) or ()}
