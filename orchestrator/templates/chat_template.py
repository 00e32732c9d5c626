"""A model's tokenizer and chat template: rows go in, tokens and labels come out."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.config.schema import ModelSection
from orchestrator.errors import InputError, first_line
from orchestrator.templates.conversation import BadRow, Conversation, Mask
from orchestrator.templates.fallback import FALLBACKS, without_fallbacks
from orchestrator.templates.incremental import IncrementalEncoder
from orchestrator.templates.labels import TurnLabeller, labelled
from orchestrator.templates.masks import hidden_tokens
from orchestrator.templates.reasoning import REASONING, THINK_END
from orchestrator.templates.renderer import Renderer
from orchestrator.templates.source import template_text
from orchestrator.templates.spans import covered
from orchestrator.templates.special_tokens import TurnMarkers
from trainers.batching.tokens import TokenSequence

# Raise it when the same row and template give other tokens, so that no cache serves the old ones.
RULES = 3
FALLBACK_REMARKS = {
    lack: f"hold what the chat template has no place for, so {instead}."
    for lack, instead in FALLBACKS.items()
}
EMPTY_THOUGHT_REMARK = (
    "have an answer with no reasoning, so the model learns to write an empty think block. Where the "
    "template allows, `model.template_args: {enable_thinking: false}` puts it in the prompt instead."
)


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: dict[str, Any], stop_tokens: list[int]) -> None:
        self.tokenizer = tokenizer
        self.arguments = arguments
        self._encoder = IncrementalEncoder(tokenizer)
        self.model_stops = _distinct(tokenizer.eos_token_id, *stop_tokens)
        """The tokens that end the model's generation, by its own files."""
        self.stop_tokens, self.turns, frame = self.model_stops, None, ""
        self._given = tokenizer.chat_template
        if self._given:
            own = Renderer(tokenizer, without_fallbacks(self._given), arguments)
            self.turns = turns = TurnLabeller(own, self._encoder, self.model_stops)
            self.stop_tokens = _distinct(turns.ending.token, *self.model_stops, turns.call_ending())
            tokenizer.chat_template, frame = turns.mended.text, turns.frame()
        self._markers = TurnMarkers(tokenizer, frame, self.stop_tokens)

    @classmethod
    def load(cls, folder: Path, section: ModelSection, text: str | None = None) -> "ChatTemplate":
        """`text` is the template that a run recorded."""
        from transformers import AddedToken, AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=section.trust_remote_code
            )
        except Exception as error:  # Each tokenizer class fails in a way of its own.
            raise InputError(
                f"model.path: the tokenizer of {section.path} cannot be loaded: {first_line(error)}"
            ) from None
        # Not marked as special, or servers would drop them from answers.
        new = [
            token for token in section.special_tokens if token not in tokenizer.get_added_vocab()
        ]
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in new])
        tokenizer.chat_template = text or template_text(folder, section, tokenizer)
        try:
            return cls(tokenizer, section.template_args, _generation_stops(folder))
        except BadRow as problem:
            raise InputError(f"{section.template or section.path}: {problem}.") from None

    @property
    def text(self) -> str:
        """The template as it is saved with the run; empty for a model that has none."""
        return self.tokenizer.chat_template or ""

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the same row could give other tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        parts = [
            RULES,
            FALLBACK_REMARKS,  # Cached counts hold them, and `settle` must know them again.
            self.turns and self.turns.mended.text,
            self.arguments,
            self.tokenizer.special_tokens_map,
            backend.to_str() if backend else self.tokenizer.get_vocab(),
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def training_sequences(self, conversation: Conversation) -> list[TokenSequence]:
        if conversation.text is not None:
            return [self._text_sequence(conversation.text, conversation.masks.get(0))]
        return self._needed_turns().training_sequences(conversation)

    def test_sequence(self, conversation: Conversation) -> TokenSequence:
        return self._needed_turns().test_sequence(conversation)

    def _text_sequence(self, text: str, mask: Mask | None) -> TokenSequence:
        """A document as the tokenizer frames it, ended by EOS. Nothing predicts its first token."""
        tokens = list(self.tokenizer.encode(text, verbose=False))
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        if tokens[:2] == [bos, bos]:
            del tokens[0]
        if tokens[-2:] == [eos, eos]:
            del tokens[-1]
        if eos is not None and tokens[-1:] != [eos]:
            tokens.append(eos)
        if len(tokens) < 2:
            raise BadRow("its text is a single token, so there is nothing to learn")
        sequence = labelled(tokens, [(1, len(tokens))])
        if mask:
            own = self._encoder.encode(text)
            start = int(tokens[: len(own)] != own.tolist())  # After the tokenizer's own BOS.
            hidden = covered(mask.content, len(text))
            for index in hidden_tokens(text, hidden, self._encoder.offsets(text, own)):
                sequence.labelled[start + index] = False
            if not sequence.labelled.any():
                raise BadRow("no token of it is trained, so there is nothing to learn")
        return sequence

    def forged_tokens(self, conversation: Conversation) -> list[str]:
        """Text in the row that the model would read as the start or the end of a turn."""
        return self._markers.found_in(conversation)

    def remarks(self, conversation: Conversation) -> list[str]:
        """What the user should know of how the row is written. Each ends "3 of 10 rows ..."."""
        if not self.turns:
            return []
        lacking = self.turns.dialect.lacking(conversation.messages, conversation.tools)
        remarks = [remark for lack, remark in FALLBACK_REMARKS.items() if lack in lacking]
        if self.turns.expects_reasoning and any(
            message["role"] == "assistant"
            and index not in conversation.untrained
            and not (message.get(REASONING) or THINK_END in message["content"])
            for index, message in enumerate(conversation.messages)
        ):
            remarks.append(EMPTY_THOUGHT_REMARK)
        return remarks

    def settle(self, remarks: Collection[str]) -> None:
        """If none of the rows remarked on needed a fallback, the template is saved as it came."""
        if self.turns:
            needed = any(remark in remarks for remark in FALLBACK_REMARKS.values())
            self.tokenizer.chat_template = self.turns.mended.text if needed else self._given

    def decode(self, tokens: Any) -> str:
        return self._encoder.decode(tokens)

    def _needed_turns(self) -> TurnLabeller:
        if not self.turns:
            raise InputError(
                "model.path: the model has no chat template, and the data holds conversations. Use "
                "its instruction-tuned variant, or set model.template to a Jinja file or to an "
                "ms-swift template's name, such as `chatml`."
            )
        return self.turns


def _distinct(*tokens: int | None) -> tuple[int, ...]:
    return tuple(dict.fromkeys(token for token in tokens if token is not None))


def _generation_stops(folder: Path) -> list[int]:
    """transformers falls back on config.json too."""
    for name in ("generation_config.json", "config.json"):
        with suppress(OSError, ValueError, KeyError):
            stops = json.loads((folder / name).read_bytes())["eos_token_id"]
            return stops if isinstance(stops, list) else [stops]
    return []
