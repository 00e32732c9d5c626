"""Turns a conversation into tokens and labels.

The rule: the tokens before each trained answer are exactly the prompt that inference would build.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from orchestrator.templates.answers import Answer, Ending, answer_of
from orchestrator.templates.conversation import BadRow, Conversation, Message, Span
from orchestrator.templates.coverage import Coverage
from orchestrator.templates.dialect import FUNCTION, RETURNED, calling, dialect_of
from orchestrator.templates.fallback import with_fallbacks
from orchestrator.templates.incremental import Encoded, IncrementalEncoder, Tokens, begins
from orchestrator.templates.masks import hidden_characters, hidden_tokens
from orchestrator.templates.reasoning import THINK_END
from orchestrator.templates.renderer import ANSWERED, ASKED, INSTRUCTED, Renderer
from orchestrator.templates.spans import covered, gaps
from orchestrator.templates.window import Misled, Window
from trainers.batching.tokens import TokenSequence


class TurnLabeller:
    """`own` runs the maker's template, and `mended` runs it behind the fallbacks that it needs."""

    def __init__(self, own: Renderer, encoder: IncrementalEncoder, stops: Collection[int]) -> None:
        self.own, self._encoder = own, encoder
        self.ending = Ending.of(own, stops)
        self.dialect = dialect_of(own)
        self.mended = replace(own, text=with_fallbacks(own.text, self.dialect.lacks))
        self._coverage = Coverage(self.mended, self.dialect, self.ending)
        self.expects_reasoning = THINK_END in self._answer(own, [ASKED, ANSWERED], None).text

    def training_sequences(self, conversation: Conversation) -> list[TokenSequence]:
        """One sequence; or more, where a later prompt does not begin with the turns as trained."""
        renderer, messages = self._spelled(conversation)
        answer_to = partial(self._answer, renderer, tools=conversation.tools)
        indices = [
            index
            for index, message in enumerate(messages)
            if message["role"] == "assistant" and index not in conversation.untrained
        ]
        sequences = partial(self._sequences, conversation, renderer, messages, indices)
        try:
            window = Window(renderer, messages, conversation.tools)
            return sequences(window.answers(indices, answer_to))
        except Misled:
            openings = (messages[: index + 1] for index in indices)
            return sequences((answer_to(turns), turns) for turns in openings)

    def _sequences(
        self,
        conversation: Conversation,
        renderer: Renderer,
        messages: list[Message],
        indices: list[int],
        answers: Iterable[tuple[Answer, list[Message]]],
    ) -> list[TokenSequence]:
        """Each answer comes with the turns that the template was shown for it."""
        tools, encoded = conversation.tools, self._encoder.encoded
        sequences: list[tuple[Tokens, list[Span]]] = []
        known, last = None, indices[-1]
        for index, (answer, shown) in zip(indices, answers, strict=True):
            if index == last or self._coverage.problem(shown, tools):
                self._coverage.check(messages[: index + 1], tools)
            prompt = (
                encoded(answer.prompt, known) if known else self._encoder.opening(answer.prompt)
            )
            known, tokens = self._answered(prompt, answer)
            continues = sequences and begins(prompt.tokens, sequences[-1][0])
            spans = sequences.pop()[1] if continues else []
            start, hidden = len(prompt.tokens), []
            if index in conversation.masks:
                characters = self._hidden(conversation, index, renderer, shown)
                offsets = self._encoder.offsets(answer.text, tokens[start:], prompt.text)
                hidden = [(n, n + 1) for n in hidden_tokens(answer.text, characters, offsets)]
            spans += [(start + a, start + b) for a, b in gaps(hidden, len(tokens) - start)]
            sequences.append((tokens, spans))
        assert known
        # What follows the last label cannot change the loss. It is kept for those who read the row.
        ends_row = last == len(messages) - 1
        whole = known.text + answer.after if ends_row else renderer.whole(messages, tools)
        if whole != known.text and begins(everything := encoded(whole, known).tokens, tokens):
            sequences[-1] = everything, sequences[-1][1]
        return [labelled(tokens, spans) for tokens, spans in sequences]

    def _hidden(
        self, conversation: Conversation, index: int, renderer: Renderer, shown: list[Message]
    ) -> np.ndarray:
        def write(message: Message) -> str:
            turn = self.dialect.spelled([message])[0]
            if calls := turn.get("tool_calls"):  # With the ids that they have in the row.
                turn["tool_calls"] = shown[-1]["tool_calls"][: len(calls)]
            answer = self._answer(renderer, [*shown[:-1], turn], conversation.tools)
            return answer.text.removesuffix(self.ending.trained)

        return hidden_characters(conversation.messages[index], conversation.masks[index], write)

    def test_sequence(self, conversation: Conversation) -> TokenSequence:
        """The prompt and, labelled, the expected answer if the row holds one."""
        renderer, messages = self._spelled(conversation)
        history = messages[: len(conversation.prompt)]
        prompt = self._encoder.opening(renderer.prompt(history, conversation.tools))
        self._coverage.check(history, conversation.tools)
        tokens = prompt.tokens
        if conversation.answer:
            _, tokens = self._answered(prompt, self._answer(renderer, messages, conversation.tools))
        return labelled(tokens, [(len(prompt.tokens), len(tokens))])

    def call_ending(self) -> int | None:
        """The special token that ends a tool call: gpt-oss has one for that alone."""
        try:
            call = self._answer(self.mended, self.dialect.spelled([ASKED, calling(FUNCTION)]), None)
        except BadRow:
            return None
        token = self._encoder.encode(call.text)[-1]
        return token if token in self.own.tokenizer.added_tokens_decoder else None

    def frame(self) -> str:
        """All that the template writes around turns, but not what it writes of tool calls."""
        call = self.dialect.spelled([ASKED, calling(FUNCTION), RETURNED])
        with_call, with_result = self.mended.attempt(call[:2]), self.mended.attempt(call)
        result = with_result[len(with_call) :] if with_result.startswith(with_call) else ""
        turns = self.mended.attempt([INSTRUCTED, ASKED, ANSWERED, ASKED])
        return turns + self.own.prompt([ASKED]) + result

    def _spelled(self, conversation: Conversation) -> tuple[Renderer, list[Message]]:
        """The fallbacks change nothing in a row that needs none, so it is spared their time."""
        lacking = self.dialect.lacking(conversation.messages, conversation.tools)
        return self.mended if lacking else self.own, self.dialect.spelled(conversation.messages)

    def _answer(
        self, renderer: Renderer, messages: list[Message], tools: list[Any] | None
    ) -> Answer:
        return answer_of(renderer, self.dialect, self.ending, messages, tools)

    def _answered(self, prompt: Encoded, answer: Answer) -> tuple[Encoded, Tokens]:
        """The prompt and answer as one text; and the tokens that are trained."""
        if not prompt.tokens:
            raise BadRow("the chat template makes an empty prompt of it")
        together = self._encoder.encoded(prompt.text + answer.text, prompt)
        if begins(together.tokens, prompt.tokens):
            return together, together.tokens
        # A token spans the boundary. At inference the prompt is tokenized alone, so it wins.
        return together, prompt.tokens + self._encoder.continuation(answer.text, self.ending.token)


def labelled(tokens: Sequence[int], spans: list[Span]) -> TokenSequence:
    return TokenSequence(np.asarray(tokens, dtype=np.int32), covered(spans, len(tokens)))
