"""Finds the text of a chat template: the model's own, a Jinja file, or an ms-swift name."""

import json
from pathlib import Path
from typing import Any

from orchestrator.config.schema import ModelSection
from orchestrator.errors import InputError
from orchestrator.files.text import read_small_text

# Stanford Alpaca's prompt. It needs no token that a base model has not learned.
ALPACA = r"""{{- bos_token or '' }}
{%- if messages[0].role == 'system' %}{{ messages[0].content }}
{%- else %}Below is an instruction that describes a task. Write a response that appropriately completes the request.
{%- endif %}
{%- for message in messages %}
{%- if message.role == 'user' %}{{ '\n\n### Instruction:\n' + message.content }}
{%- elif message.role == 'assistant' %}{{ '\n\n### Response:\n' + message.content + eos_token }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\n\n### Response:\n' }}{% endif %}"""  # noqa: E501


def template_text(folder: Path, section: ModelSection, tokenizer: Any) -> str | None:
    if not section.template:
        return _joined(tokenizer.chat_template or _processor_template(folder))
    if section.template == "alpaca":
        return ALPACA
    path = Path(section.template)
    if not path.is_absolute():
        from orchestrator.templates.swift import swift_template

        return swift_template(section.template, tokenizer)
    text = read_small_text(path)
    if "messages" not in text:
        raise InputError(f"model.template: {path} is no chat template: it never uses `messages`.")
    if text.lstrip().startswith('{"') or text.startswith("{\n"):
        raise InputError(
            f"model.template: {path} is JSON. Put the text of its `chat_template` in a .jinja file."
        )
    return text


def _processor_template(folder: Path) -> Any:
    """Some multimodal models keep their template with the image processor."""
    try:
        return json.loads((folder / "chat_template.json").read_bytes())["chat_template"]
    except (OSError, ValueError, KeyError):
        return None


def _joined(template: str | dict[str, str] | None) -> str | None:
    """One text that chooses between named templates as transformers does."""
    if not isinstance(template, dict):
        return template or None
    if "default" not in template or "tool_use" not in template:
        return template.get("default") or template.get("tool_use")
    # Jinja drops the newline that ends a template, and the one after a tag.
    tools, plain = (template[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools %}}\n{tools}{{{{ '' }}}}{{% else %}}\n{plain}{{{{ '' }}}}{{% endif %}}"
