"""The `blind_test` section."""

from orchestrator.config.data_section import UnweightedSources
from orchestrator.config.values import AutoCount, Name, Names, Ranks, Section


class FieldRule(Section):
    equals: Name | None = None
    """The answer's field that must equal the gold value."""
    contained_in: Name | None = None
    """The answer's field in which the gold value must occur."""


class BlindTestSection(Section):
    max_new_tokens: AutoCount = None
    """The longest answer to generate. The default is 1.25 times the longest answer in the data, plus 16."""
    batch: AutoCount = None
    """How many prompts one copy of the model answers at once. The default is as many as fit, up to 32."""
    workers: Ranks | None = None
    """The number of workers for the test. The default is the number that train. They hold as many copies
    of the model as fit."""
    fields: dict[str, FieldRule] = {}
    """How to check each key of a test row's `gold`: `{equals: FIELD}` or `{contained_in: FIELD}`. By
    default it must equal the answer's field of the same name."""
    required_fields: Names | None = None
    """The fields that an answer's JSON must have. The default is those that every JSON answer in the
    training data has."""
    scorer: str | None = None
    """Your own scoring function, as `file.py:function` or `module:function`. It gets the answer and the
    test row."""
    regression: UnweightedSources | None = None
    """General prompts that show what training made worse. It takes any form that `data.test` takes."""
