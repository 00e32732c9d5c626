"""What the user is told beside the config."""

import re
from dataclasses import dataclass, field

from orchestrator.config.environment import REDACTED, URL_PASSWORD

KNOWN_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|ms-[0-9a-f]{8}-[0-9a-f-]{27})")


@dataclass
class Notes:
    remarks: list[str] = field(default_factory=list)
    """How the input was understood, and what was assumed."""
    lost: list[str] = field(default_factory=list)
    """What was not carried over and may change the result, each with its place and the reason."""
    needless: list[str] = field(default_factory=list)
    """The keys that were not carried over and do not change what is learned."""


def without_secrets(text: str) -> str:
    """The last line of defence: the values of keys that are not carried over are never quoted."""
    return KNOWN_TOKEN.sub(REDACTED, URL_PASSWORD.sub(f"://{REDACTED}@", text))
