"""Tokenizes text that grows, without going over its beginning again."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Encoded:
    """A text, and exactly the tokens that it has when tokenized alone."""

    text: str
    tokens: list[int]


class Encoder:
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
        self._last_opening = Encoded("", [])
        # The backend alone spares the offsets. The first call also ends any saved truncation.
        self._backend = None
        sample = " A sample,\n\nof 12 words. " + "".join(list(self._cuts.values())[:2])
        expected = self.encode(sample)
        if backend and backend.encode(sample, add_special_tokens=False).ids == expected:
            self._backend = backend

    def encode(self, text: str) -> list[int]:
        if self._backend:
            return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Any) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def encoded(self, text: str, known: Encoded) -> Encoded:
        """`known` saves work if the text begins with it."""
        if text.startswith(known.text):
            for index in reversed(range(len(known.tokens))):
                if cut := self._cuts.get(known.tokens[index]):
                    rest = self.encode(text[known.text.rfind(cut) :])
                    if rest[:1] == known.tokens[index : index + 1]:
                        return Encoded(text, known.tokens[:index] + rest)
                    break
        return Encoded(text, self.encode(text))

    def opening(self, text: str) -> Encoded:
        """A row's first prompt, which mostly begins as the last row's did: a system prompt, tools."""
        last, end, shared = self._last_opening, 0, (0, 0)
        for count, token in enumerate(last.tokens, 1):
            if cut := self._cuts.get(token):
                end = last.text.find(cut, end) + len(cut)
                if not text.startswith(last.text[:end]):
                    break
                shared = end, count
        self._last_opening = self.encoded(
            text, Encoded(text[: shared[0]], last.tokens[: shared[1]])
        )
        return self._last_opening

    def continuation(self, text: str, end_of_turn: int) -> list[int]:
        """The tokens of a text that follows others, less the space that SentencePiece puts first."""
        cut = self._cuts.get(end_of_turn, "")
        for before in ("", cut, "\n", "\0"):
            start = self.encode(before)
            tokens = self.encode(before + text)[len(start) :]
            if self.decode([end_of_turn, *tokens]) == self.decode([end_of_turn]) + text:
                return tokens
        return self.encode(text)


def begins(tokens: list[int], start: list[int]) -> bool:
    return tokens[: len(start)] == start
