"""Finds the parts of an answer that get no loss, in the text that the template makes of it."""

from collections.abc import Callable

import numpy as np

from orchestrator.templates.conversation import BadRow, Mask, Message, Span
from orchestrator.templates.reasoning import REASONING, reasoning_in, split_thought
from orchestrator.templates.spans import covered, shared_length

MARK = "RAYSFTPART"


def hidden_characters(message: Message, mask: Mask, write: Callable[[Message], str]) -> np.ndarray:
    """For each character of `write(message)`, which is the answer without its end-of-turn token.

    What the template writes before the first part goes with that part, and what closes the
    reasoning goes with the reasoning.
    """
    text = write(message)
    hidden = np.zeros(len(text), dtype=bool)
    starts: dict[int, bool] = {}
    calls = message.get("tool_calls", [])
    fewer = write({**message, "tool_calls": []}) if calls else text
    for number in range(len(calls)):
        more = write({**message, "tool_calls": calls[: number + 1]})
        start = shared_length(fewer, more)
        end = len(more) - shared_length(fewer[start:][::-1], more[start:][::-1])
        hidden[start:end] = starts[start] = number in mask.calls
        fewer = more

    content, reasoning = message["content"], message.get(REASONING, "")
    thought = "" if reasoning else split_thought(content)[0]
    in_content = covered(mask.content, len(content))
    in_reasoning = covered(mask.reasoning, len(reasoning))

    def locate(key: str, offset: int, core: str) -> int:
        """Where the template puts the text that stands at `offset` in the message's `key`."""
        marked = message[key][:offset] + MARK + message[key][offset:]
        start = write({**message, key: marked}).find(MARK)
        if start < 0 or not text.startswith(core, start):
            raise BadRow(
                "the chat template changes an answer's text, so its flags cannot be placed"
            )
        return start

    body_start, thought_end, closing_hidden = len(text), None, False
    if core := reasoning.strip() or reasoning_in(thought).strip():
        key, flags = (REASONING, in_reasoning) if reasoning.strip() else ("content", in_content)
        offset = reasoning.find(core) if key == REASONING else thought.rfind(core, 0, _end(thought))
        start = locate(key, offset, core)
        thought_end = start + len(core)
        hidden[start:thought_end] = flags[offset : offset + len(core)]
        starts[start] = bool(flags[offset if key == REASONING else thought.find(thought.strip())])
        closing_hidden = flags[offset + len(core) - 1 if key == REASONING else _end(thought)]
    if core := content[len(thought) :].strip():
        offset = content.find(core, len(thought))
        start = locate("content", offset, core)
        # The space around it is there unless the template trims it.
        before = shared_length(content[len(thought) : offset][::-1], text[:start][::-1])
        length = shared_length(content[offset:], text[start:])
        body_start = start - before
        hidden[body_start : start + length] = in_content[offset - before : offset + length]
        opens_in_row = thought and thought_end is None
        starts[body_start] = bool(in_content[_end(thought) if opens_in_row else offset - before])
    if thought_end is not None:
        following = min((start for start in starts if start >= thought_end), default=len(text))
        hidden[thought_end:following] = closing_hidden
    if starts:
        hidden[: min(starts)] = starts[min(starts)]
    return hidden


def _end(thought: str) -> int:
    """Where its closing tag begins."""
    return thought.rfind("</")


def hidden_tokens(text: str, hidden: np.ndarray, offsets: list[Span]) -> list[int]:
    """A token with any hidden text in it is hidden; but not for the space before its word."""
    found, reached = [], 0
    for index, (start, end) in enumerate(offsets):
        # Some tokenizers leave a token's space out of its offsets.
        places = range(min(start, reached), end)
        solid = [place for place in places if not text[place].isspace()] or places
        if any(place < len(hidden) and hidden[place] for place in solid):
            found.append(index)
        reached = max(reached, end)
    return found
