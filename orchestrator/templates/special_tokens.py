"""Finds text in a row that the model would read as the start or the end of a turn."""

import re
from collections.abc import Iterable
from typing import Any

from orchestrator.templates.conversation import Conversation
from orchestrator.templates.reasoning import REASONING

# Answers use these, and system prompts explain them.
TAGS = re.compile(r"</?(think|tool_call|tool_response|tools)>")
# Markers that are plain text to some tokenizers, as Mistral's and Zephyr's are.
TEXT_MARKERS = re.compile(r"\[/?[A-Z_]{3,}\]|<\|[^|\s]+\|>|<</?SYS>>")


class TurnMarkers:
    def __init__(self, tokenizer: Any, frame: str, stop_tokens: Iterable[int]) -> None:
        """`frame` is what the template writes around turns."""
        stops = {*stop_tokens, tokenizer.bos_token_id}
        markers = set(TEXT_MARKERS.findall(frame)) | {
            text
            for text, token in tokenizer.get_added_vocab().items()
            if token in stops or (text in frame and re.fullmatch(r"[^\w\s]\S*\w\S*", text))
        }
        longest_first = sorted((m for m in markers if not TAGS.fullmatch(m)), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def found_in(self, conversation: Conversation) -> list[str]:
        texts = [str(conversation.tools)] if conversation.tools else []
        for message in conversation.messages:
            texts.append(message["content"])
            texts += [str(message[key]) for key in (REASONING, "tool_calls") if key in message]
        return list(dict.fromkeys(self._pattern.findall("\n".join(texts))))
