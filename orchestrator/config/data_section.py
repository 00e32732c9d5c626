"""The `data` section."""

from typing import Annotated, Literal

from pydantic import Field

from orchestrator.config.values import Files, Fraction, Section, Whole


class DataSection(Section):
    train: Files
    """A file, or a list of files."""
    validation: Files | None = None
    """Without it, `validation_fraction` of the training rows is held out."""
    test: Files | None = None
    """Prompts for the blind test."""
    max_length: Annotated[Whole, Field(ge=2)] = 2048
    """In tokens."""
    overlong: Literal["truncate", "drop"] = "truncate"
    """What happens to a row over `max_length`. One left with no label is always dropped."""
    skip_bad_rows: bool = False
    """List bad rows and go on, instead of stopping."""
    validation_fraction: Annotated[Fraction, Field(gt=0)] = 0.05
    """Held out by `seed`: at least 1 row and at most 1,000."""
