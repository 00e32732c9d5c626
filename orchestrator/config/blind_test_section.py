"""The `blind_test` section."""

from orchestrator.config.values import AutoCount, Count, Files, Name, Names, Ranks, Section


class FieldRule(Section):
    equals: Name | None = None
    """The answer's field that must equal the gold value."""
    contained_in: Name | None = None
    """The answer's field in which the gold value must occur."""


class BlindTestSection(Section):
    max_new_tokens: AutoCount = None
    """By default, a quarter more than the longest answer in the data, and 16."""
    batch: Count = 32
    """Prompts that a worker answers at once."""
    workers: Ranks | None = None
    """By default, as many as train. Megatron cannot generate, so after it they run FSDP2."""
    fields: dict[str, FieldRule] = {}
    """For a gold key: `{equals: FIELD}` or `{contained_in: FIELD}`. By default it equals its namesake."""
    required_fields: Names | None = None
    """By default, the fields that every JSON answer in the training data has."""
    scorer: str | None = None
    """`file.py:function` or `module:function`, called with the answer and the test row."""
    regression: Files | None = None
    """General prompts, in any form that `data.test` takes, to show what training made worse."""
