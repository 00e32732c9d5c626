"""The `blind_test` section."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from orchestrator.config.data_section import UnweightedSources
from orchestrator.config.values import AutoCount, Count, Name, Names, Positive, Ranks, Section


class FieldRule(Section):
    equals: Name | None = None
    """The answer's field that must equal the gold value."""
    contained_in: Name | None = None
    """The answer's field in which the gold value must occur."""


def server_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("should be a server's address, such as http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            "should hold neither a password nor a query; a key comes from the environment"
        )
    return url


class Judge(Section):
    url: Annotated[str, AfterValidator(server_url)]
    """The address of an OpenAI-compatible server, such as `http://localhost:8000/v1`. It is sent the test's
    prompts and answers, and the key in `RAYSFT_JUDGE_API_KEY` if that is set."""
    model: Name | None = None
    """The name of the model that judges. It is needed if the server has several."""
    criteria: Name = (
        "The better answer is correct, does all that was asked, and adds nothing false."
    )
    """What makes one answer better than the other."""
    concurrent: Annotated[Count, Field(le=256)] = 4
    """How many questions the judge is asked at once."""
    timeout_seconds: Annotated[Positive, Field(le=86400)] = 120
    """How long to wait for one reply."""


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
    judge: Judge | None = None
    """A model that [compares the two answers](metrics.md#a-judge) to each prompt."""
    regression: UnweightedSources | None = None
    """General prompts that show what training made worse. It takes any form that `data.test` takes."""
