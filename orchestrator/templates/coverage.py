"""Checks that a chat template shows the model every turn before an answer, and all of that answer."""

from typing import Any

from orchestrator.templates.answers import Ending, LeftOut, answer_of
from orchestrator.templates.conversation import BadRow, Message
from orchestrator.templates.dialect import Dialect, calling
from orchestrator.templates.reasoning import REASONING
from orchestrator.templates.renderer import THOUGHT, Renderer

MOST_SHAPES_KEPT = 10_000
NAMES = {"system": "system prompt", "user": "user's text", "tool": "tool result"}
# For each turn: its role, whether it has text, and its number of tool calls.
Shape = tuple[tuple[str, bool, int], ...]


class Coverage:
    """Rows have few shapes. Each is rendered once, with a word of its own in every place."""

    def __init__(self, renderer: Renderer, dialect: Dialect, ending: Ending) -> None:
        self._renderer, self._dialect, self._ending = renderer, dialect, ending
        self._problems: dict[tuple[Shape, bool, bool], str | None] = {}

    def check(self, messages: list[Message], tools: list[Any] | None) -> None:
        if problem := self.problem(messages, tools):
            raise BadRow(problem)

    def problem(self, messages: list[Message], tools: list[Any] | None) -> str | None:
        """For turns that the template has rendered. Only the last one's reasoning must be kept."""
        shape = tuple(
            (turn["role"], bool(turn["content"].strip()), len(turn.get("tool_calls") or ()))
            for turn in messages
        )
        reasons = (self._dialect.reasoning_field or REASONING) in messages[-1]
        if (key := (shape, reasons, bool(tools))) not in self._problems:
            if len(self._problems) >= MOST_SHAPES_KEPT:
                self._problems.clear()
            self._problems[key] = self._problem(shape, reasons, tools)
        return self._problems[key]

    def _problem(self, shape: Shape, reasons: bool, tools: list[Any] | None) -> str | None:
        turns: list[Message] = []
        expected: dict[str, str] = {}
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
        if reasons:
            turns[-1][REASONING] = THOUGHT
        try:
            written = self._written(self._dialect.spelled(turns), tools)
        except LeftOut as problem:
            return str(problem)
        except BadRow:
            return None  # It took the row's own words, so it objects only to ours.
        missing = next((what for word, what in expected.items() if word not in written), None)
        return missing and f"the chat template leaves out {missing}"

    def _written(self, turns: list[Message], tools: list[Any] | None) -> str:
        if turns[-1]["role"] != "assistant":
            return self._renderer.prompt(turns, tools)
        answer = answer_of(self._renderer, self._dialect, self._ending, turns, tools)
        return answer.prompt + answer.text
