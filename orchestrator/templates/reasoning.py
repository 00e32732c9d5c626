"""Think blocks in an answer's text: where they end, and whether they do."""

import re

from orchestrator.templates.conversation import BadRow, Message

REASONING = "reasoning_content"
THINK, THINK_END = "<think>", "</think>"
CLOSINGS = {
    **{
        f"<{name}>": f"</{name}>"
        for name in ("think", "thinking", "thought", "reasoning", "seed:think")
    },
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}
OPENING = re.compile(rf"\s*({'|'.join(map(re.escape, CLOSINGS))})", re.IGNORECASE | re.ASCII)
# An answer may speak of the tag in a sentence.
OPENS_A_BLOCK = re.compile(r"^[ \t]*<think>|<think>([ \t]*$|[A-Za-z])", re.MULTILINE)
EMPTY = re.compile(r"\s*+(<think>\s*+</think>\s*+)?")
OPEN_CALL = re.compile(r"<tool_call>\s*[{<]")
CUT_SHORT = "so it was probably cut short; finish it, or leave the row out"


def split_thought(content: str) -> tuple[str, str]:
    """The think block with the space after it, as it was written; and the rest."""
    _, found, after = content.partition(THINK_END)
    rest = after.lstrip("\n") if found else content
    return content[: len(content) - len(rest)], rest


def reasoning_in(thought: str) -> str:
    return thought.strip().removeprefix(THINK).removesuffix(THINK_END).strip("\n")


def says_nothing(content: str) -> bool:
    return EMPTY.fullmatch(content) is not None


def reasoning_once(reasoning: str, content: str) -> tuple[str, str]:
    """Logs may keep the tags in the reasoning's field, or a copy of it in the text."""
    if reasoning.rstrip().endswith(THINK_END):
        reasoning = reasoning_in(reasoning)
    thought, rest = split_thought(content)
    if not (reasoning.strip() and thought.lstrip().startswith(THINK)):
        return reasoning, content
    if reasoning_in(thought).strip() not in ("", reasoning.strip()):
        raise BadRow("has reasoning in a field, and other reasoning in a think block; keep one")
    return reasoning, rest


def check_finished(answer: Message) -> None:
    content, reasoning = answer["content"], answer.get(REASONING, "")
    for text in (content, reasoning):
        if (opened := OPENING.match(text)) and CLOSINGS[opened[1].lower()] not in text.lower():
            raise BadRow(f"opens {opened[1]} and never closes it, {CUT_SHORT}")
    thought, rest = ("", content) if reasoning else split_thought(content)
    last = rest.rpartition(THINK_END)[2]
    if THINK in last and OPENS_A_BLOCK.search(last):
        raise BadRow(f"opens {THINK} and never closes it, {CUT_SHORT}")
    if reasoning_in(thought).lstrip().startswith(THINK):
        raise BadRow(f"opens {THINK} twice; remove one")
    if thought and rest.lstrip().startswith((THINK, THINK_END)):
        raise BadRow("has a second think tag where its answer should begin; keep one think block")
    if OPEN_CALL.search(rest.rpartition("</tool_call>")[2]):
        raise BadRow(f"opens <tool_call> and never closes it, {CUT_SHORT}")
    reasons = reasoning.strip() or reasoning_in(thought).strip()
    if reasons and not rest.strip() and "tool_calls" not in answer:
        raise BadRow(f"has reasoning and no answer after it, {CUT_SHORT}")
