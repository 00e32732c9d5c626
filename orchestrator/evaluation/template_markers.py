"""What a chat template writes around a prompt's text: the marks of its turns, and today's date."""

import re
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.dialect import TOOLS
from orchestrator.templates.renderer import ANSWERED, ASKED, QUESTION, SYSTEM, Renderer

INSTRUCTED = {"role": "system", "content": SYSTEM}
LONGEST_OPENING = 16
# They differ in every field that a template can print.
MOMENTS = datetime(2027, 3, 14, 9, 26, 53, 589793), datetime(2038, 11, 27, 18, 45, 12, 271828)
PIECE = re.compile(r"RAYSFT[A-Z]+|\d+|[^\W\d]+|.", re.DOTALL)
# Over one letter for each piece: a `d`ate, with enough `c`onstant text to tell it from a user's.
DATE_IN_CONTEXT = re.compile(r"c{0,8}d(?:c{0,4}d)*")


@dataclass(frozen=True)
class TemplateMarkers:
    user_opening: list[int]
    """The tokens that open the first user's turn. What is before them is the system's part."""
    answer_opening: list[int]
    """The tokens between a user's text and the answer."""
    dates: dict[re.Pattern[str], str]
    """Each date that the template prints, and how it reads at one fixed moment."""
    bare: str
    """The prompt of a row that has no system prompt."""

    @classmethod
    def of(cls, template: ChatTemplate) -> "TemplateMarkers":
        assert template.turns is not None
        renderers = [_at(moment, template.turns.mended) for moment in MOMENTS]
        render = renderers[0].attempt

        def tokens(text: str) -> list[int]:
            # White space at the end would be joined with the text that follows it.
            return list(template.tokenizer.encode(text.rstrip(), add_special_tokens=False))

        bare = render([ASKED])
        later = render([ASKED, ANSWERED, ASKED]) or bare
        opening = tokens(later.rpartition(QUESTION)[0])[-LONGEST_OPENING:]
        # What opens a later user's turn, less all that the first one need not have before it.
        for first in filter(None, (bare, render([INSTRUCTED, ASKED]))):
            before = np.array(tokens(first.partition(QUESTION)[0]))
            while opening and not occurrences(opening, before).size:
                opening = opening[1:]
        dates: dict[re.Pattern[str], str] = {}
        for turns in ([ASKED], [INSTRUCTED, ASKED]):
            for tools in (None, TOOLS):
                dates |= _dates(*(renderer.attempt(turns, tools) for renderer in renderers))
        return cls(opening, tokens(bare.rpartition(QUESTION)[2]), dates, bare)

    def undated(self, text: str) -> str:
        for pattern, fixed in self.dates.items():
            text = pattern.sub(fixed.replace("\\", r"\\"), text)
        return text


def _at(moment: datetime, renderer: Renderer) -> Renderer:
    return replace(renderer, arguments={**renderer.arguments, "strftime_now": moment.strftime})


def occurrences(part: list[int], ids: np.ndarray) -> np.ndarray:
    """Where `part` begins in `ids`."""
    if not part:
        return np.zeros(0, dtype=np.int64)
    places = np.flatnonzero(ids[: max(0, len(ids) - len(part) + 1)] == part[0])
    for offset, token in enumerate(part):
        places = places[ids[places + offset] == token]
    return places


def _dates(first: str, second: str) -> dict[re.Pattern[str], str]:
    """From one prompt, as it is written at two moments."""
    pairs = list(zip(*(PIECE.findall(re.sub(" +", " ", t)) for t in (first, second)), strict=False))
    kinds = "".join("d" if a != b else "-" if a.startswith("RAYSFT") else "c" for a, b in pairs)
    found = {}
    for match in DATE_IN_CONTEXT.finditer(kinds):
        date = pairs[match.start() : match.end()]
        pattern = r"\A" * (match.start() == 0) + "".join(_matching(*pair) for pair in date)
        found[re.compile(pattern)] = "".join(a for a, _ in date)
    return found


def _matching(first: str, second: str) -> str:
    if first == second:
        return " +" if first == " " else re.escape(first)
    return r"\d+" if first.isdigit() else r"[^\W\d]+"
