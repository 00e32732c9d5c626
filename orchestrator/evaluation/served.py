"""Takes the blind test through a server, and says why its answers are not the run's own."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from orchestrator import events
from orchestrator.errors import InputError
from orchestrator.evaluation.chat_server import ChatServer, NoReply, Reply, in_parallel
from orchestrator.evaluation.eval_sets import EvalSet
from orchestrator.evaluation.predictions import Example, Prediction
from orchestrator.runs.served import Cause
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.conversation import BadRow, Conversation, Message
from orchestrator.templates.tool_calls import answer_text, in_api_form

CONCURRENT = 4
# The mean likeness of answers, from 0 to 1, below which they are other answers.
ALIKE = 0.8


def ask_server(
    server: ChatServer, model: str, test: EvalSet, template: ChatTemplate
) -> tuple[list[Prediction], list[int | None]]:
    """Greedily. With the answers, how many tokens the server made of each prompt."""

    def ask(example: Example) -> Reply:
        body: dict[str, Any] = {"model": model, "messages": in_api_form(example.prompt)}
        body |= {"temperature": 0, "max_tokens": test.max_new_tokens}
        try:
            return server.complete(body | ({"tools": example.tools} if example.tools else {}))
        except NoReply as error:
            raise InputError(
                f"--endpoint: {server.url} was asked {example.source}, and {error}"
            ) from None

    replies = []
    with events.progress("blind test, served model", len(test.examples)) as advance:
        for reply in in_parallel(ask, test.examples, CONCURRENT):
            replies.append(reply)
            advance(len(replies), "")
    pairs = zip(test.examples, replies, strict=True)
    answers = [Prediction(one, _text(reply, one, template), reply.cut_off) for one, reply in pairs]
    return answers, [reply.prompt_tokens for reply in replies]


def _text(reply: Reply, example: Example, template: ChatTemplate) -> str:
    """The server has taken the calls out of the text, so they are written back."""
    turn: Message = {"role": "assistant", "content": reply.text, "tool_calls": reply.calls}
    try:
        asked = Conversation([*example.prompt, turn], example.tools)
        return answer_text(template, asked) if reply.calls else reply.text
    except (BadRow, LookupError, TypeError):
        return reply.text


def likely_causes(
    served: Sequence[Prediction],
    own: Sequence[Prediction],
    base: Sequence[Prediction],
    prompt_tokens: Sequence[int | None],
    *,
    scores_worse: bool,
) -> list[Cause]:
    """None if the server gives the run's answers, as nearly as rounding lets it. Pure."""
    found = [_template(own, prompt_tokens), _stop_token(served, own), _adapter(served, own, base)]
    if causes := [cause for cause in found if cause]:
        return causes
    likeness = fmean(map(_likeness, served, own))
    if likeness >= ALIKE and not scores_worse:
        return []
    evidence = (
        f"The prompts have the right length and the answers end, but they are only {likeness:.0%} like "
        "the run's own. Quantization, a lower precision or a repetition penalty does that. Serve "
        "more bits, with the server's penalties off."
    )
    return [Cause(name="quantization", evidence=evidence)]


def _template(own: Sequence[Prediction], counts: Sequence[int | None]) -> Cause | None:
    pairs = zip(own, counts, strict=True)
    gaps = [n - len(one.example.prompt_tokens) for one, n in pairs if isinstance(n, int) and n]
    if 2 * len(unlike := [gap for gap in gaps if gap]) <= len(gaps):
        return None
    gap = round(median(unlike))
    evidence = (
        f"The server makes other tokens of {len(unlike):,} of {len(gaps):,} prompts, typically "
        f"{abs(gap):,} {'more' if gap > 0 else 'fewer'}. Give it the export's chat_template.jinja."
    )
    return Cause(name="template", evidence=evidence)


def _stop_token(served: Sequence[Prediction], own: Sequence[Prediction]) -> Cause | None:
    ended = [(s, o) for s, o in zip(served, own, strict=True) if not o.cut_off and o.text]
    longer = [(s, o) for s, o in ended if s.cut_off or len(s.text) > len(o.text)]
    if 2 * (going_on := sum(s.text.startswith(o.text) for s, o in longer)) <= len(ended):
        return None
    evidence = (
        f"{going_on:,} of {len(ended):,} answers go on where the run's own end. Give the server the "
        "stop tokens in the export's generation_config.json."
    )
    return Cause(name="stop_token", evidence=evidence)


def _adapter(
    served: Sequence[Prediction], own: Sequence[Prediction], base: Sequence[Prediction]
) -> Cause | None:
    rows = [(s, o, b) for s, o, b in zip(served, own, base, strict=True) if o.text != b.text]
    if 2 * (nearer := sum(_likeness(s, b) > _likeness(s, o) for s, o, b in rows)) <= len(rows):
        return None
    evidence = (
        f"{nearer:,} of {len(rows):,} answers are more like the base's than the adapter's. Check "
        "that the adapter is loaded, and that --served-model names it."
    )
    return Cause(name="adapter", evidence=evidence)


def _likeness(one: Prediction, other: Prediction) -> float:
    from rapidfuzz.distance import Indel

    return Indel.normalized_similarity(one.text, other.text)
