"""The text that the model should write after a prompt: an answer, and the token that ends it."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from orchestrator.templates.conversation import BadRow, Message
from orchestrator.templates.dialect import OPEN_THINKING, Dialect
from orchestrator.templates.reasoning import (
    REASONING,
    THINK,
    THINK_END,
    reasoning_in,
    split_thought,
)
from orchestrator.templates.renderer import ANSWER, ANSWERED, ASKED, QUESTION, Renderer

CLOSED_THINKING = re.compile(r"</think>\s*\Z")
LOOKED_BACK = 32
THINKING_IS_OFF = (
    "it has reasoning, but the chat template's prompt turns thinking off. Turn that on in "
    "model.template_args (often `enable_thinking: true`), or remove the reasoning"
)


class LeftOut(BadRow):
    """The template took an answer, and did not write all of it."""


@dataclass(frozen=True)
class Ending:
    closing: str
    """All that the template writes after a last answer."""
    trained: str
    """The part of that up to its first special token; or EOS, if it has none."""
    token: int

    @classmethod
    def of(cls, renderer: Renderer, stops: Collection[int]) -> "Ending":
        tokenizer = renderer.tokenizer
        _, found, closing = renderer.whole([ASKED, ANSWERED]).rpartition(ANSWER)
        if not found:
            raise BadRow("the chat template leaves out the assistant's answer")
        added = {text: token for text, token in tokenizer.get_added_vocab().items() if text.strip()}
        places = sorted((closing.find(text), -len(text), text) for text in added if text in closing)
        if places:
            start, _, text = places[0]
            end = start + len(text)
            if added[text] not in stops:
                # Command R7B closes the response, and only then the turn.
                for other, token in added.items():
                    if token in stops and closing.startswith(other, end):
                        return cls(closing, closing[:end] + other, token)
            return cls(closing, closing[:end], added[text])
        if tokenizer.eos_token is None:
            raise BadRow(
                "the chat template ends an answer with no special token, and there is no EOS"
            )
        return cls(closing, tokenizer.eos_token, tokenizer.eos_token_id)


@dataclass(frozen=True)
class Answer:
    prompt: str
    text: str
    after: str
    """What the template writes after the text, if it writes the text as it is trained."""


def answer_of(
    renderer: Renderer,
    dialect: Dialect,
    ending: Ending,
    messages: list[Message],
    tools: list[Any] | None,
) -> Answer:
    """For the last of the messages, which are spelled in the dialect."""
    *history, message = messages
    prompt = renderer.prompt(history, tools)
    thought = ""
    if dialect.hides_reasoning:
        thought, message = _without_thought(message)
    reasoning = message.get(dialect.reasoning_field or REASONING) or reasoning_in(thought)
    if CLOSED_THINKING.search(prompt[-LOOKED_BACK:]):
        if reasoning.strip() or reasoning_in(split_thought(message["content"])[0]).strip():
            raise BadRow(THINKING_IS_OFF)
        thought = ""

    whole = renderer.whole([*history, message], tools)
    if whole.startswith(prompt):
        written = whole[len(prompt) :]
    else:
        written = _written_alone(renderer, message, bool(reasoning and not thought))
    if written.endswith(ending.closing):
        written = written.removesuffix(ending.closing) + ending.trained
    else:
        written = written.rstrip()  # A tool call may end in a token of its own.
    text = _with_thought(prompt, thought, written)
    _check_complete(text, message, reasoning)
    trained = prompt + text
    return Answer(prompt, text, whole[len(trained) :] if whole.startswith(trained) else "")


def _without_thought(message: Message) -> tuple[str, Message]:
    rest = dict(message)
    if reasoning := rest.pop(REASONING, "").strip("\n"):
        return f"{THINK}\n{reasoning}\n{THINK_END}\n\n", rest
    thought, rest["content"] = split_thought(message["content"])
    return thought, rest


def _written_alone(renderer: Renderer, message: Message, has_reasoning: bool) -> str:
    """For a template that rewrites earlier turns, or opens an answer otherwise than it writes one."""
    opening = renderer.prompt([ASKED]).partition(QUESTION)[2]
    written = renderer.whole([ASKED, message]).partition(QUESTION)[2]
    if written.startswith(opening):
        return written[len(opening) :]
    header = renderer.whole([ASKED, ANSWERED]).partition(QUESTION)[2].partition(ANSWER)[0]
    opened = OPEN_THINKING.search(opening)
    if has_reasoning and opened and written.startswith(opening[: opened.start()] + THINK):
        return written[opened.start() :]
    if has_reasoning and not opened and opening != header and opening.startswith(header):
        raise BadRow(THINKING_IS_OFF)  # Gemma 4's prompt then ends in an empty thought channel.
    for start in (header, header.rstrip()):
        if written.startswith(start):
            return written[
                start.index(THINK_END) if opened and THINK_END in start else len(start) :
            ]
    raise BadRow(
        "the chat template writes this answer in a way that its own prompt does not lead to"
    )


def _with_thought(prompt: str, thought: str, written: str) -> str:
    """Opens the think block unless the prompt has, and closes one that the prompt leaves open."""
    opened = OPEN_THINKING.search(prompt[-LOOKED_BACK:])
    if written.lstrip("\n").startswith(THINK_END):
        thought = reasoning_in(thought)
    elif opened and not thought and THINK_END not in written:
        thought = f"{THINK}\n\n{THINK_END}\n\n"
    elif thought and THINK not in thought and not opened:
        thought = f"{THINK}\n{thought}"
    text = thought + written
    if opened and text.lstrip().startswith(THINK):
        return text.lstrip().removeprefix(THINK).removeprefix(opened[0].removeprefix(THINK))
    return text


def _check_complete(text: str, message: Message, reasoning: str) -> None:
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    if any(text.count(name) < names.count(name) for name in names):
        raise LeftOut("the chat template leaves out a tool call; give each call a turn of its own")
    thought, content = split_thought(message["content"])
    beside = " beside a tool call" if names else ""
    for what, part in (("reasoning", reasoning or reasoning_in(thought)), ("text", content)):
        if part.strip() not in text and "".join(part.split()) not in "".join(text.split()):
            raise LeftOut(f"the chat template leaves out or changes an answer's {what}{beside}")
