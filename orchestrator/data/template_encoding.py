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
        normalizes = not tokenizer.is_fast or tokenizer.backend_tokenizer.normalizer is not None
        self._cuts = {
            token: added.content
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.content.strip()
            and not (added.single_word or (added.normalized and normalizes))
        }

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Any) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def encoded(self, text: str, known: Encoded | None = None) -> Encoded:
        """`known` saves work if the text begins with it."""
        if known and text.startswith(known.text):
            for index in reversed(range(len(known.tokens))):
                if cut := self._cuts.get(known.tokens[index]):
                    rest = self.encode(text[known.text.rfind(cut) :])
                    if rest[:1] == known.tokens[index : index + 1]:
                        return Encoded(text, known.tokens[:index] + rest)
                    break
        return Encoded(text, self.encode(text))

    def continuation(self, text: str, end_of_turn: int) -> list[int]:
        """The tokens of a text that follows others, less the space that SentencePiece puts first."""
        alone = self.encode(text)
        cut = self._cuts.get(end_of_turn, "")
        for before in ("", cut, "\n", "\0"):
            start = self.encode(before)
            tokens = self.encode(before + text)[len(start) :]
            if self.decode([end_of_turn, *tokens]) == self.decode([end_of_turn]) + text:
                return tokens
        return alone


def begins(tokens: list[int], start: list[int]) -> bool:
    return tokens[: len(start)] == start
