"""Tokenizes text that grows, without going over its beginning again."""

from array import array
from dataclasses import dataclass
from typing import Any, TypeAlias

from orchestrator.templates.conversation import BadRow, Span
from orchestrator.templates.spans import shared_length

# A long row's tokens are copied and compared at each answer, which a list would make slow.
Tokens: TypeAlias = "array[int]"
CONTEXT = 64


@dataclass(frozen=True)
class Encoded:
    """A text, and exactly the tokens that it has when tokenized alone."""

    text: str
    tokens: Tokens


class IncrementalEncoder:
    """Tokenizers cut at special tokens first, so nothing before one depends on what follows it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        backend = tokenizer.backend_tokenizer if tokenizer.is_fast else None
        normalizes = backend is None or backend.normalizer is not None
        added = tokenizer.added_tokens_decoder
        all_added = "\0".join(token.content for token in added.values())
        self._cuts = {
            number: token.content
            for number, token in added.items()
            if token.content.strip()
            and not (token.single_word or (token.normalized and normalizes))
            and all_added.count(token.content) == 1
        }
        self._last_opening = Encoded("", array("i"))
        # The backend alone spares the offsets. The first call also ends any saved truncation.
        self._backend = None
        sample = " A sample,\n\nof 12 words. " + "".join(list(self._cuts.values())[:2])
        expected = self.encode(sample)
        if backend and backend.encode(sample, add_special_tokens=False).ids == expected.tolist():
            self._backend = backend

    def encode(self, text: str) -> Tokens:
        if self._backend:
            ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        else:
            ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return array("i", ids)

    def decode(self, tokens: Any) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def encoded(self, text: str, known: Encoded) -> Encoded:
        """`known` saves the work on all that both texts begin with, up to a special token."""
        shared, start = shared_length(text, known.text), len(known.text)
        for index in reversed(range(len(known.tokens) if shared else 0)):
            if cut := self._cuts.get(known.tokens[index]):
                start = known.text.rfind(cut, 0, start)
                if start + len(cut) <= shared:
                    rest = self.encode(text[start:])
                    if rest[:1] == known.tokens[index : index + 1]:
                        return Encoded(text, known.tokens[:index] + rest)
                    break
        return Encoded(text, self.encode(text))

    def opening(self, text: str) -> Encoded:
        """A row's first prompt, which mostly begins as the last row's did: a system prompt, tools."""
        self._last_opening = self.encoded(text, self._last_opening)
        return self._last_opening

    def offsets(self, text: str, tokens: Tokens, prompt: str = "") -> list[Span]:
        """Where each of its tokens lies in a text, which may have been tokenized after a prompt."""
        for before in (prompt[-CONTEXT:], prompt, "", *list(self._cuts.values())[:1], "\n", "\0"):
            found = self._tokenizer(
                before + text,
                add_special_tokens=False,
                return_offsets_mapping=self._tokenizer.is_fast,
                verbose=False,
            )
            if "offset_mapping" in found and found["input_ids"][-len(tokens) :] == tokens.tolist():
                own = found["offset_mapping"][-len(tokens) :]
                return [(max(a - len(before), 0), max(b - len(before), 0)) for a, b in own]
        raise BadRow(
            "this tokenizer does not say where its tokens lie, so the flags of parts cannot be "
            "placed; flag whole turns"
        )

    def continuation(self, text: str, end_of_turn: int) -> Tokens:
        """The tokens of a text that follows others, less the space that SentencePiece puts first."""
        cut = self._cuts.get(end_of_turn, "")
        for before in ("", cut, "\n", "\0"):
            start = self.encode(before)
            tokens = self.encode(before + text)[len(start) :]
            if self.decode([end_of_turn, *tokens]) == self.decode([end_of_turn]) + text:
                return tokens
        return self.encode(text)


def begins(tokens: Tokens, start: Tokens) -> bool:
    return tokens[: len(start)].tobytes() == start.tobytes()
