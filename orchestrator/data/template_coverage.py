"""Checks that a chat template shows the model every turn that comes before an answer."""

from typing import Any

from orchestrator.data.conversations import Message
from orchestrator.data.reading import BadRow
from orchestrator.data.template_dialect import Dialect, calling
from orchestrator.data.template_renderer import Renderer

MOST_SHAPES_KEPT = 10_000
NAMES = {"system": "system prompt", "user": "user's text", "tool": "tool result"}
# For each turn: its role, whether it has text, and its number of tool calls.
Shape = tuple[tuple[str, bool, int], ...]


class Coverage:
    """Rows have few shapes. Each is rendered once, with a word of its own in every place."""

    def __init__(self, renderer: Renderer, dialect: Dialect) -> None:
        self._renderer, self._dialect = renderer, dialect
        self._problems: dict[tuple[Shape, bool], str | None] = {}

    def check(self, history: list[Message], tools: list[Any] | None) -> None:
        shape = tuple(
            (turn["role"], bool(turn["content"].strip()), len(turn.get("tool_calls") or ()))
            for turn in history
        )
        if (key := (shape, bool(tools))) not in self._problems:
            if len(self._problems) >= MOST_SHAPES_KEPT:
                self._problems.clear()
            self._problems[key] = self._problem(shape, tools)
        if problem := self._problems[key]:
            raise BadRow(problem)

    def _problem(self, shape: Shape, tools: list[Any] | None) -> str | None:
        turns, expected = [], {}
        for number, (role, has_text, calls) in enumerate(shape, 1):
            text = f"RAYSFT{number}TEXT" if has_text else ""
            names = [f"raysft{number}call{call}x" for call in range(calls)]
            turns.append(
                calling(*names, content=text) if calls else {"role": role, "content": text}
            )
            expected |= dict.fromkeys(names, f"a tool call of turn {number}")
            # To gpt-oss the text beside a call is reasoning, which history may lose.
            if text and not calls:
                expected[text] = f"the {NAMES.get(role, 'answer')} of turn {number}"
        prompt = self._renderer.prompt(self._dialect.spelled(turns), tools)
        missing = next((what for word, what in expected.items() if word not in prompt), None)
        return missing and f"the chat template leaves out {missing}"
