"""Finds the prompts of a long conversation without rendering all its turns for each.

The template is shown the first turns and the latest, and the text of those between is put back. A
template is a program, so nothing is taken on trust: turns are left out only where the template is
seen to write the others as before, and the text is checked against the whole conversation's.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from orchestrator.templates.answers import Answer
from orchestrator.templates.conversation import BadRow, Message
from orchestrator.templates.renderer import ANSWERED, ASKED, Renderer
from orchestrator.templates.spans import shared_length

# In turns: the fewest that stay in view, the fewest that leave it together, and the longest run of
# tool calls that stays in view with its question.
IN_VIEW, STRIDE, LONGEST_ROUND = 4, 8, 24


class Misled(Exception):
    """The template writes the whole conversation otherwise than the turns in view had shown."""


class Window:
    def __init__(self, renderer: Renderer, messages: list[Message], tools: list[Any] | None):
        self._renderer, self._messages, self._tools = renderer, messages, tools
        self._first = next(i for i, turn in enumerate(messages) if turn["role"] == "assistant")
        self._open_fully()

    def _open_fully(self) -> None:
        self._pinned, self._start = self._messages[: self._first], self._first
        # The text of the turns in view begins with `_shown`, which stands for `_actual`.
        self._shown = self._actual = ""
        self._hides_unsettled = False
        self._hidden_questions: set[str] = set()

    def _turns(self, end: int) -> list[Message]:
        return self._pinned + self._messages[self._start : end]

    def answers(
        self, indices: list[int], answer_to: Callable[[list[Message]], Answer]
    ) -> Iterator[tuple[Answer, list[Message]]]:
        """Each with the turns that were in view. `Misled` voids those that came before it."""
        unchecked: tuple[int, Answer] | None = None
        next_check, saw_repeat = 0, False

        def check(index: int, answer: Answer) -> None:
            if answer_to(self._messages[: index + 1]) != answer:
                raise Misled

        for index in indices:
            turns = self._turns(index + 1)
            seen = self._attempt(turns, answer_to) if self._actual else answer_to(turns)
            if seen is None:
                if unchecked:
                    check(*unchecked)
                self._open_fully()
                seen = answer_to(turns := self._turns(index + 1))
            answer = replace(seen, prompt=self._actual + seen.prompt[len(self._shown) :])
            unchecked = (index, answer) if self._actual else None
            # Mistral's template finds the last question by comparing turns, so a repeat matters.
            repeats = self._messages[index - 1]["content"] in self._hidden_questions
            if unchecked and (index >= next_check or (repeats and not saw_repeat)):
                check(*unchecked)
                unchecked, next_check, saw_repeat = None, 3 * index, saw_repeat or repeats
            yield answer, turns
            if index - self._start >= IN_VIEW + STRIDE and index != indices[-1]:
                self._slide(index, seen.prompt, answer.prompt)
        if unchecked:
            check(*unchecked)

    def _attempt(
        self, turns: list[Message], answer_to: Callable[[list[Message]], Answer]
    ) -> Answer | None:
        """None if the template rewrites the first turns, as it may those that are out of view."""
        try:
            answer = answer_to(turns)
        except BadRow:
            return None
        return answer if answer.prompt.startswith(self._shown) else None

    def _slide(self, end: int, seen: str, actual: str) -> None:
        """Leaves out the oldest turns in view; or, if the template needs them, pins them."""
        messages = self._messages
        recent = range(end - 1, max(end - LONGEST_ROUND, 0), -1)
        question = next((i for i in recent if messages[i]["role"] == "user"), recent[-1])
        starts = range(min(end - IN_VIEW, question), self._start + STRIDE - 1, -1)
        start = next((i for i in starts if messages[i]["role"] == "assistant"), None)
        if start is None:
            return
        leaving = messages[self._start : start]
        if self._spliced(self._pinned + messages[start:end], self._turns(end), seen, actual):
            self._hidden_questions |= {t["content"] for t in leaving if t["role"] == "user"}
        else:
            self._pinned = self._pinned + leaving
        self._start = start

    def _spliced(self, fewer: list[Message], turns: list[Message], seen: str, actual: str) -> bool:
        try:
            shorter = self._renderer.prompt(fewer, self._tools)
            later = self._renderer.prompt([*turns, ANSWERED, ASKED], self._tools)
        except BadRow:
            return False
        head = shorter[: shared_length(shorter, seen)]
        tail = shorter[len(head) :]
        if len(shorter) >= len(seen) or not (seen.endswith(tail) and actual.endswith(tail)):
            return False
        # Text that the next question will rewrite, as it does reasoning between tool calls, may
        # leave the view only if some stays in it, to show when that happens.
        unsettled = self._hides_unsettled or not later.startswith(seen.removesuffix(tail))
        if unsettled and later.startswith(head):
            return False
        self._shown, self._actual = head, actual.removesuffix(tail)
        self._hides_unsettled = unsettled
        return True
