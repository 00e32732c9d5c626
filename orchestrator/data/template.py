"""Turns a conversation into tokens and labels, through the model's own chat template.

The rule: the tokens before each trained answer are exactly the prompt that inference would build.
"""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config.schema import ModelSection
from orchestrator.data.conversations import Conversation, Message
from orchestrator.data.reading import BadRow
from orchestrator.errors import InputError, first_line
from orchestrator.text_files import read_small_text
from trainers.tokens import TokenSequence

MARKER = "RAYSFTANSWER"


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: dict[str, Any], stop_tokens: list[int]) -> None:
        self.tokenizer = tokenizer
        self.arguments = arguments
        self.text: str = tokenizer.get_chat_template()
        self._closing, self._end_of_turn, ending_token = self._find_ending()
        self.supplies_end_of_turn = self._closing.startswith(self._end_of_turn)
        stops = [ending_token, tokenizer.eos_token_id, *stop_tokens]
        self.stop_tokens = tuple(dict.fromkeys(token for token in stops if token is not None))

    @classmethod
    def load(cls, folder: Path, section: ModelSection, text: str | None = None) -> "ChatTemplate":
        """`text` is the template that a run recorded."""
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=section.trust_remote_code
            )
        except Exception as error:  # Each tokenizer class fails in a way of its own.
            raise InputError(
                f"model.path: the tokenizer of {section.path} cannot be loaded: {first_line(error)}"
            ) from None
        if text is not None:
            tokenizer.chat_template = text
        elif section.template:
            tokenizer.chat_template = read_small_text(Path(section.template))
        if not tokenizer.chat_template:
            raise InputError(
                f"model.path: {section.path} has no chat template. Use its instruction-tuned "
                "variant, or name a Jinja file in model.template."
            )
        try:
            return cls(tokenizer, section.template_args, _generation_stops(folder))
        except BadRow as problem:
            raise InputError(f"{section.template or section.path}: {problem}.") from None

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the same conversation could give other tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else self.tokenizer.get_vocab()
        parts = [
            self.tokenizer.chat_template,
            self.arguments,
            self.tokenizer.special_tokens_map,
            vocabulary,
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def training_sequences(self, conversation: Conversation) -> list[TokenSequence]:
        """One sequence; or more, where a later prompt does not begin with the turns as trained."""
        messages = conversation.messages
        sequences: list[tuple[list[int], list[bool]]] = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                prompt, answer = self._turn(messages[: index + 1], conversation.tools)
                earlier = (
                    sequences.pop()[1] if sequences and _begins(prompt, sequences[-1][0]) else []
                )
                labelled = earlier + [False] * (len(prompt) - len(earlier)) + [True] * len(answer)
                sequences.append((prompt + answer, labelled))
        whole = self._encode(self._render(messages, conversation.tools, prompt=False))
        tokens, labelled = sequences[-1]
        if _begins(whole, tokens):
            sequences[-1] = whole, labelled + [False] * (len(whole) - len(tokens))
        return [_sequence(tokens, labelled) for tokens, labelled in sequences]

    def test_sequence(self, conversation: Conversation) -> TokenSequence:
        """The prompt and, labelled, the expected answer if the row holds one."""
        if conversation.answer:
            prompt, answer = self._turn(conversation.messages, conversation.tools)
        else:
            prompt, answer = (
                self._encode(self._render(conversation.messages, conversation.tools, prompt=True)),
                [],
            )
        return _sequence(prompt + answer, [False] * len(prompt) + [True] * len(answer))

    def decode(self, tokens: Any) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _turn(
        self, messages: list[Message], tools: list[Any] | None
    ) -> tuple[list[int], list[int]]:
        """The tokens of the last turn's prompt, and of its answer."""
        prompt = self._render(messages[:-1], tools, prompt=True)
        answer = self._answer_text(
            prompt, self._render(messages, tools, prompt=False), messages[-1]
        )
        prompt_tokens, together = self._encode(prompt), self._encode(prompt + answer)
        if not prompt_tokens:
            raise BadRow("the chat template makes an empty prompt of it")
        if _begins(together, prompt_tokens):
            return prompt_tokens, together[len(prompt_tokens) :]
        # A token spans the boundary. At inference the prompt is tokenized alone, so it wins.
        return prompt_tokens, self._encode(answer)

    def _answer_text(self, prompt: str, whole: str, message: Message) -> str:
        if not whole.startswith(prompt):
            # The template opens a new answer otherwise than it writes a finished one.
            if message.get("tool_calls"):
                raise BadRow(
                    "the chat template writes this tool call in a way that its own prompt does not lead to"
                )
            content = message["content"]
            opened = next((tag for tag in ("<think>\n", "<think>") if prompt.endswith(tag)), "")
            return str(content.removeprefix(opened) + self._end_of_turn)
        answer = whole[len(prompt) :]
        if answer.endswith(self._closing):
            return answer.removesuffix(self._closing) + self._end_of_turn
        return answer.rstrip()  # A tool call may end in a token of its own.

    def _find_ending(self) -> tuple[str, str, int]:
        """All that follows a last answer; the part of it that is trained; its last token."""
        example = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARKER}]
        _, found, closing = self._render(example, None, prompt=False).rpartition(MARKER)
        if not found:
            raise BadRow("the chat template leaves out the assistant's answer")
        added = {
            text: token for text, token in self.tokenizer.get_added_vocab().items() if text.strip()
        }
        places = sorted((closing.find(text), -len(text), text) for text in added if text in closing)
        if places:
            start, _, text = places[0]
            return closing, closing[: start + len(text)], added[text]
        if self.tokenizer.eos_token is None:
            raise BadRow(
                "the chat template ends an answer with no special token, and there is no EOS"
            )
        return closing, self.tokenizer.eos_token, self.tokenizer.eos_token_id

    def _render(self, messages: list[Message], tools: list[Any] | None, *, prompt: bool) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages,
                    tools=tools,
                    tokenize=False,
                    add_generation_prompt=prompt,
                    **self.arguments,
                )
            )
        except Exception as error:  # A template is a program, and may raise anything.
            line = f" on its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise BadRow(f"the chat template fails{line}: {first_line(error)}") from None

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _begins(tokens: list[int], start: list[int]) -> bool:
    return tokens[: len(start)] == start


def _sequence(tokens: list[int], labelled: list[bool]) -> TokenSequence:
    return TokenSequence(np.array(tokens, dtype=np.int32), np.array(labelled, dtype=bool))


def _generation_stops(folder: Path) -> list[int]:
    try:
        stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    except (OSError, ValueError, KeyError):
        return []
    return stops if isinstance(stops, list) else [stops]
