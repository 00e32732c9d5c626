"""Takes the values of `env` out of text that others wrote, such as a library's error."""

import re
from collections.abc import Mapping
from typing import Any

from orchestrator.config.environment import REDACTED, is_harmless

# Switches and small numbers occur in any text, and taking them out would only garble it.
PLAIN_SETTING = re.compile(r".{0,3}|(?i:true|false|none|auto)", re.DOTALL)


def scrubbed(document: Any, env: Mapping[str, str]) -> Any:
    """A text, or a JSON document with every text in it."""
    secrets = {
        spelling
        for name, value in env.items()
        if not (is_harmless(name, value) or PLAIN_SETTING.fullmatch(value))
        for spelling in (value, repr(value)[1:-1])
    }
    pattern = re.compile("|".join(map(re.escape, sorted(secrets, key=len, reverse=True))))

    def scrub(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: scrub(value) for key, value in part.items()}
        if isinstance(part, list):
            return [*map(scrub, part)]
        return pattern.sub(REDACTED, part) if isinstance(part, str) else part

    return scrub(document) if secrets else document
