"""Writes one of ms-swift's named templates as Jinja, which any server can run."""

import difflib
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from types import SimpleNamespace
from typing import Any

from orchestrator.errors import InputError, first_line
from orchestrator.templates.conversation import Message
from orchestrator.templates.reasoning import THINK
from orchestrator.templates.renderer import ANSWERED, ASKED, INSTRUCTED, Renderer

PLACES = {
    "{{SYSTEM}}": "system",
    "{{QUERY}}": "turn.content",
    "{{ROUND0}}": "loop.index0 // 2",
    "{{ROUND1}}": "(loop.index0 // 2 + 1)",
}
JINJA = """\
{#- ms-swift's template NAME, written as Jinja by raysft. -#}
{%- set has_system = messages[0].role == 'system' -%}
{%- set system = messages[0].content if has_system else DEFAULT_SYSTEM -%}
{%- set turns = messages[1:] if has_system else messages -%}
{%- set thinking = enable_thinking if enable_thinking is defined else THINKS -%}
{{- (SYSTEM_PREFIX) if system else (PLAIN_PREFIX) -}}
{%- for turn in turns -%}
  {%- if turn.role != ['user', 'assistant'][loop.index0 % 2] or loop.index0 >= MOST_TURNS -%}
    {{- raise_exception(REFUSAL) -}}
  {%- elif turn.role == 'user' -%}
    {{- (LAST_PROMPT) if loop.revindex <= 2 else (PLAIN_PROMPT) -}}
  {%- elif not loop.last -%}
    {{- (EARLIER_ANSWER) ~ (SEPARATOR) -}}
  {%- else -%}
    {{- ('' if turn.content.startswith('<think>') else NO_THOUGHT) ~ turn.content ~ (SUFFIX) -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- OPEN_THOUGHT if thinking else NO_THOUGHT -}}
{%- endif -%}
"""


def swift_template(name: str, tokenizer: Any) -> str:
    """Some of its templates are code too, so the result is held against ms-swift's own prompts."""
    with _quiet():
        meta = _registered(name)
        try:
            theirs = swift_encoder(name, tokenizer)
            text = _jinja(name, theirs.template_meta, tokenizer)
            ours = Renderer(tokenizer, text, {"enable_thinking": theirs.enable_thinking})
            same = all(
                tokenizer.decode(tokenizer.encode(ours.prompt(turns), add_special_tokens=False))
                == tokenizer.decode(theirs.encode({"messages": turns})["input_ids"])
                for turns in _examples(meta)
            )
            cause = "its prompts come out differently"
        except Exception as error:  # Each template class needs other things of its model.
            same, cause = False, first_line(error)
    if not same:
        raise InputError(
            f"model.template: ms-swift's template {name} cannot be written as Jinja for this "
            f"tokenizer ({cause}). Remove model.template to use the model's own, or name a Jinja file."
        )
    return text


def swift_encoder(name: str, tokenizer: Any, **options: Any) -> Any:
    """ms-swift's template object, which wants to be told of a model that it has not loaded."""
    from swift.template import get_template

    described = copy(tokenizer)
    described.model_info = SimpleNamespace(
        config=SimpleNamespace(), task_type="causal_lm", max_model_len=None, model_dir=""
    )
    described.model_meta = SimpleNamespace(is_multimodal=False, model_type=None)
    template = get_template(described, template_type=name, **options)
    template.dummy_model = SimpleNamespace()  # Or a few templates would ask a hub for the model.
    return template


def _registered(name: str) -> Any:
    try:
        from swift.template import TEMPLATE_MAPPING
    except ImportError:
        raise InputError(
            f"model.template: {name} is no file, and ms-swift's template names need ms-swift: "
            "pip install 'ms-swift>=4.6,<4.7'. Or name a Jinja file."
        ) from None
    if name not in TEMPLATE_MAPPING:
        nearest = difflib.get_close_matches(name, TEMPLATE_MAPPING, n=3)
        hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
        raise InputError(
            f"model.template: {name} is neither a file nor an ms-swift template.{hint}"
        )
    return TEMPLATE_MAPPING[name]


def _examples(meta: Any) -> Iterator[list[Message]]:
    turns = [ASKED, ANSWERED, ASKED] if meta.support_multi_round else [ASKED]
    yield [dict(ASKED)]
    system = [INSTRUCTED] if meta.support_system else []
    yield [dict(turn) for turn in (*system, *turns)]


def _jinja(name: str, meta: Any, tokenizer: Any) -> str:
    def expression(pieces: list[Any] | None) -> str:
        text = "".join(
            piece if isinstance(piece, str) else "".join(tokenizer.convert_ids_to_tokens(piece))
            for piece in pieces or ()
        )
        parts = re.split("(" + "|".join(map(re.escape, PLACES)) + ")", text)
        return " ~ ".join(PLACES.get(part) or _quoted(part) for part in parts if part) or "''"

    bare = tokenizer.encode("a", add_special_tokens=False)
    framed = tokenizer.encode("a")
    bos = [framed[: framed.index(bare[0])]] if meta.auto_add_bos else []
    system_prefix = meta.prefix if meta.is_post_system else meta.system_prefix or meta.prefix
    cut = "turn.content.split('</think>')[-1].strip()"
    drops_thoughts = meta.is_thinking and not meta.preserve_thinking
    values = {
        "NAME": name,
        "DEFAULT_SYSTEM": _quoted(meta.default_system or ""),
        "THINKS": str(_thinks(meta)).lower(),
        "SYSTEM_PREFIX": expression(bos + system_prefix),
        "PLAIN_PREFIX": expression(bos + meta.prefix),
        "MOST_TURNS": "loop.length" if meta.support_multi_round else "2",
        "REFUSAL": _quoted(
            f"{name} takes the user's and the assistant's turns in alternation"
            if meta.support_multi_round
            else f"{name} takes one question and one answer"
        ),
        "LAST_PROMPT": expression(meta.system_prompt) + " if system else " + expression(meta.prompt)
        if meta.is_post_system
        else expression(meta.prompt),
        "PLAIN_PROMPT": expression(meta.prompt),
        "EARLIER_ANSWER": f"{_quoted(meta.history_thinking_prefix)} ~ {cut}"
        if drops_thoughts
        else "turn.content",
        "SEPARATOR": expression(meta.chat_sep),
        "SUFFIX": expression(meta.suffix),
        "OPEN_THOUGHT": _quoted(meta.thinking_prefix),
        "NO_THOUGHT": _quoted(meta.non_thinking_prefix),
    }
    return re.sub(r"\b[A-Z_]{4,}\b", lambda word: values[word[0]], JINJA)


def _thinks(meta: Any) -> bool:
    """Where an empty think block is the way not to think, an open prompt suits every answer."""
    skipped = meta.non_thinking_prefix
    is_empty_block = THINK in skipped and skipped.startswith(meta.thinking_prefix)
    return bool(meta.is_thinking and (not skipped or is_empty_block))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@contextmanager
def _quiet() -> Iterator[None]:
    """ms-swift logs as it is imported, and each setting of a template."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
