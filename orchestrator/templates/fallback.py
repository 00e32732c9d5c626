"""Jinja that goes before a chat template, and rewrites as plain turns what that template lacks.

Being Jinja, it is saved with the adapter, and inference builds the prompts that were trained.
"""

import json
from collections.abc import Collection

# What a template may lack, and what is done instead.
FALLBACKS = {
    "system": "the system prompt goes at the start of the user's turn",
    "tools": "tools are listed in the system prompt",
    "calls": "tool calls are written in <tool_call> tags",
    "results": "tool results become a user's turn, in <tool_response> tags",
    "reasoning": "reasoning is written in <think> tags before the answer",
}

_PREAMBLE = r"""
{%- macro raysft_text(content) -%}
  {%- if content is string -%}{{ content }}
  {%- elif content -%}{{ content | map(attribute='text') | join }}
  {%- endif -%}
{%- endmacro -%}
{%- set raysft = namespace(given=messages, turns=[], text='', system='', after_result=false) -%}
{%- if tools and 'tools' in raysft_lacks -%}
  {%- set raysft.text = 'You can call these tools:\n<tools>\n'
    ~ (tools | map('tojson') | join('\n')) ~ '\n</tools>' -%}
  {%- if 'calls' in raysft_lacks -%}
    {%- set raysft.text = raysft.text ~ '\nTo call one, write:\n'
      ~ '<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>' -%}
  {%- endif -%}
  {%- if messages[0].role == 'system' -%}
    {%- set raysft.text = raysft_text(messages[0].content) ~ '\n\n' ~ raysft.text -%}
    {%- set raysft.given = messages[1:] -%}
  {%- endif -%}
  {%- set raysft.given = [{'role': 'system', 'content': raysft.text}] + raysft.given -%}
{%- endif -%}
{%- for turn in raysft.given -%}
  {%- set raysft.text = raysft_text(turn.content) -%}
  {%- if turn.role == 'system' and 'system' in raysft_lacks -%}
    {%- set raysft.system = raysft.system ~ (raysft.text ~ '\n\n' if raysft.text else '') -%}
  {%- elif turn.role == 'user' and raysft.system -%}
    {%- set raysft.turns = raysft.turns + [dict(turn, content=raysft.system ~ raysft.text)] -%}
    {%- set raysft.system = '' -%}
  {%- elif turn.role == 'tool' and 'results' in raysft_lacks -%}
    {%- set raysft.text = '<tool_response>\n' ~ raysft.text ~ '\n</tool_response>' -%}
    {%- if raysft.after_result -%}
      {%- set raysft.text = raysft.turns[-1].content ~ '\n' ~ raysft.text -%}
      {%- set raysft.turns = raysft.turns[:-1] -%}
    {%- endif -%}
    {%- set raysft.turns = raysft.turns + [{'role': 'user', 'content': raysft.text}] -%}
  {%- elif turn.role == 'assistant' -%}
    {%- set calls = turn.tool_calls if turn.tool_calls and 'calls' in raysft_lacks else [] -%}
    {%- set thought = turn.reasoning_content if 'reasoning' in raysft_lacks else '' -%}
    {%- for one in calls -%}
      {%- set given = one.function.arguments -%}
      {%- set raysft.text = raysft.text ~ ('\n' if raysft.text else '')
        ~ '<tool_call>\n{"name": ' ~ (one.function.name | tojson)
        ~ ', "arguments": ' ~ (given if given is string else given | tojson) ~ '}\n</tool_call>' -%}
    {%- endfor -%}
    {%- if thought -%}
      {%- set raysft.text = '<think>\n' ~ thought.strip('\n') ~ '\n</think>\n\n' ~ raysft.text -%}
    {%- endif -%}
    {%- set kept = turn.items() | rejectattr(0, 'eq', 'tool_calls') | list if calls else turn -%}
    {%- set raysft.turns = raysft.turns + [dict(kept, content=raysft.text) if calls or thought else turn] -%}
  {%- else -%}
    {%- set raysft.turns = raysft.turns + [turn] -%}
  {%- endif -%}
  {%- set raysft.after_result = turn.role == 'tool' -%}
{%- endfor -%}
{%- set messages = raysft.turns -%}
{#- The template itself: #}
"""


def with_fallbacks(text: str, lacks: Collection[str]) -> str:
    if not lacks:
        return text
    return (
        "{#- raysft's fallbacks, format 1: what the template below lacks is written as text. -#}\n"
        f"{{%- set raysft_lacks = {json.dumps(sorted(lacks))} -%}}{_PREAMBLE}{text}"
    )


def without_fallbacks(text: str) -> str:
    """The maker's template, out of one that a run has saved."""
    return text.partition(_PREAMBLE)[2] or text
