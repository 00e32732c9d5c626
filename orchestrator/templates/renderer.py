"""Runs a Jinja chat template, as transformers runs it at inference."""

from dataclasses import dataclass
from typing import Any

from orchestrator.errors import first_line
from orchestrator.templates.conversation import BadRow, Message

# Words that no template writes by itself, to find where it puts each part of a conversation.
SYSTEM, QUESTION = "RAYSFTSYSTEM", "RAYSFTQUESTION"
ANSWER, THOUGHT = "RAYSFTANSWER", "RAYSFTTHOUGHT"
INSTRUCTED: Message = {"role": "system", "content": SYSTEM}
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}


@dataclass(frozen=True)
class Renderer:
    tokenizer: Any
    text: str
    arguments: dict[str, Any]

    def prompt(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """The turns, and the opening of the next answer."""
        return self._render(messages, tools, add_generation_prompt=True)

    def whole(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        return self._render(messages, tools, add_generation_prompt=False)

    def attempt(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """What the model would read or write of the turns; nothing, if the template refuses them."""
        render = self.whole if messages[-1]["role"] == "assistant" else self.prompt
        try:
            return render(messages, tools)
        except BadRow:
            return ""

    def _render(self, messages: list[Message], tools: list[Any] | None, **options: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools,
                chat_template=self.text,
                tokenize=False,
                **options,
                **self.arguments,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            line = f" on its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise BadRow(f"the chat template fails{line}: {first_line(error)}") from None
