"""Ollama's Modelfile. Left to itself, Ollama takes the known template that is most like the model's."""

import json
import re

from orchestrator.export.gguf import GGUF_FILE
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.renderer import ANSWER, ANSWERED, ASKED, INSTRUCTED, QUESTION, SYSTEM

MODELFILE = "Modelfile"
TURNS = (
    "{{- if .System }}<before>{{ .System }}<after>{{ else }}<bare>{{ end }}"
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}<opening>{{ else }}<asked>{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}<answered>{{ end }}'
    "{{ end }}{{ end }}"
)


def modelfile(template: ChatTemplate) -> str:
    lines = [f"FROM ./{GGUF_FILE}"]
    if text := _go_template(template):
        lines.append(f'TEMPLATE """{text}"""')
    stops = (template.decode([token]) for token in template.stop_tokens)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\s]+', stop)]
    # Its default penalty would change the answers that were tested.
    return "\n".join([*lines, "PARAMETER repeat_penalty 1"]) + "\n"


def _go_template(template: ChatTemplate) -> str | None:
    """For system, user and assistant turns, from what the Jinja template writes around them."""
    if template.turns is None:
        return None
    render, marks = template.turns.mended.attempt, f"{SYSTEM}|{QUESTION}|{ANSWER}"
    long = re.split(marks, render([INSTRUCTED, ASKED, ANSWERED, ASKED]))
    if len(long) != 5:
        return None
    pieces = dict(zip(("before", "after", "asked", "answered", "opening"), long, strict=True))
    pieces["bare"] = render([ASKED]).partition(QUESTION)[0]
    tokenizer = template.tokenizer
    if tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:  # Then Ollama adds it too.
        for name in ("before", "bare"):
            pieces[name] = pieces[name].removeprefix(tokenizer.bos_token)
    return re.sub(r"<(\w+)>", lambda name: _literal(pieces[name[1]]), TURNS)


def _literal(text: str) -> str:
    """As a Go string with no quote inside, which could end the Modelfile's own."""
    parts = (json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"'))
    return '{{ "' + "\\x22".join(parts) + '" }}'
