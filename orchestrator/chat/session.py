"""A loaded result, answering one conversation at a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from orchestrator import events
from orchestrator.chat.devices import local_devices, spread
from orchestrator.chat.prompts import conversation_in, tokens_of, turn
from orchestrator.errors import InputError, RunFailed
from orchestrator.models.model import Model
from orchestrator.runs.result import Result
from orchestrator.templates.conversation import BadRow, Conversation
from trainers.events import WorkerError
from trainers.generation.streaming import Streamer
from trainers.job import ModelSpec, Sampling
from trainers.out_of_memory import is_out_of_memory

Show = Callable[[str, str], None]
"""Takes who answers, and all of that answer so far."""
Showing = Callable[[list[str]], AbstractContextManager[Show]]

BASE = "base"
# What a character decodes to until its last byte has come.
UNFINISHED = "\ufffd"


class Session:
    def __init__(
        self, result: Result, *, with_base: bool, max_new_tokens: int, sampling: Sampling
    ) -> None:
        self._sampling, self._asked = sampling, 0
        self.system: str | None = None
        self.history: list[dict[str, Any]] = []
        self._max_new_tokens = max_new_tokens
        self._sides = [result.weights.name, *([BASE] if with_base else [])]
        section = result.config.model
        base = result.open_base() if with_base or not result.full else None
        whole = ModelSpec(
            result.weights, dtype=section.dtype, trust_remote_code=section.trust_remote_code
        )
        self.model = base or Model(section, whole)
        if base is None:
            self.model.template = result.template(result.weights)
        self.template, self._positions = self.model.template, self.model.positions
        if base:
            base.download_weights()
        devices = local_devices(result.config)
        models = 2 if result.full and base else 1
        stages = spread(result.config, self.model, devices, models, max_new_tokens)
        tuned = whole if result.full else result.weights
        with _explained():
            self._streamer = Streamer(base.spec if base else None, tuned, devices, stages)

    def go_on(self, text: str, showing: Showing) -> None:
        """The conversation's next turn. One that fails or is stopped is forgotten."""
        asked = [*self.history, turn("user", text)]
        self.history = [*asked, turn("assistant", self._answer(Conversation(asked), showing))]

    def answer_alone(self, line: str, showing: Showing) -> None:
        """`line` is a prompt, or a row of a test file."""
        self._answer(conversation_in(line) or Conversation([turn("user", line)]), showing)

    def _answer(self, conversation: Conversation, showing: Showing) -> str:
        """Shows each side's answer, and gives the tuned one's."""
        if self.system and conversation.messages[0]["role"] != "system":
            turns = [turn("system", self.system), *conversation.messages]
            conversation = replace(conversation, messages=turns)
        prompt, limit = tokens_of(conversation, self.template), self._max_new_tokens
        if self._positions:
            if len(prompt) >= self._positions:
                raise BadRow(
                    f"the prompt is {len(prompt):,} tokens, and the model reads {self._positions:,}"
                )
            limit = min(limit, self._positions - len(prompt))
        with showing(self._sides) as show, _explained():
            answers = {side: self._stream(prompt, limit, side, show) for side in self._sides}
        self._asked += 1  # So that the same question again gets other draws.
        for side, (_, ended) in answers.items():
            if not ended:
                cause = "--max-new-tokens" if limit == self._max_new_tokens else "its last position"
                events.say(f"(The {side} was cut off after {limit} tokens: {cause}.)", "faint")
        return answers[self._sides[0]][0]

    def _stream(self, prompt: list[int], limit: int, side: str, show: Show) -> tuple[str, bool]:
        tokens: list[int] = []

        def on_token(token: int) -> None:
            tokens.append(token)
            show(side, self.template.decode(tokens).rstrip(UNFINISHED))

        stops = self.template.stop_tokens
        ended = self._streamer.answer(
            prompt,
            stops,
            limit,
            on_token,
            tuned=side != BASE,
            sampling=self._sampling,
            key=self._asked,
        )
        show(side, text := self.template.decode(tokens))
        return text, ended


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        raise InputError(str(error)) from None
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunFailed(
            "Out of memory: chat holds the model and the conversation on this machine. "
            "For a larger model, `raysft export --merge` it and use a server."
        ) from None
