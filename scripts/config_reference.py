"""Prints docs/config.md from the schema: `make docs`."""

import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from orchestrator.config.keys import known_keys, section_of

INTRODUCTION = """\
# Config

```yaml
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, test: test.jsonl}
train: {epochs: 1, lr: 1e-3}
```

A config is one YAML file. Only `model.path` and `data.train` are required. The file may be up to 1 MiB in
size, and nested up to 32 levels deep.

## Overriding keys on the command line

```sh
raysft train job.yaml train.lr=1e-4 lora=null 'data.train=[a.jsonl, b.jsonl]'
```

- An override of `train.steps` replaces the file's `train.epochs`, and the reverse.
- A mapping, as in `'train={lr: 1e-4}'`, replaces the whole section.
- A relative path in an override starts from the current folder. In the file, it starts from the config's folder.

## How values are read

- `1e-4` is read as a number wherever a number is expected.
- A key with no value counts as absent. To turn something off, write `null`.
- Where the default is `null` and raysft chooses the value, as for `train.micro_batch`, `auto` means the
  same as `null`.
- Inside braces or brackets, a comma ends a value. So `{steps: 1,000}`, `[0,001]` and `{targets: q_proj,v_proj}`
  are refused. Write `1000`, `0.001` and `[q_proj, v_proj]`.
- An unknown or repeated key is refused, even if it has no value. A key that has no effect because of another key
  gets a warning.

## All keys

`make docs` generates this page from `orchestrator/config/`.

| Key | Default | Meaning |
| --- | --- | --- |
"""


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{choice}`" for choice in get_args(annotation)]
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def reference() -> str:
    rows = []
    for key, field in known_keys():
        if not field.description:
            continue
        if field.is_required():
            default = "required"
        elif section_of(field) or key == "name":
            default = ""
        else:
            value = str(field.default) if isinstance(field.default, Path) else field.default
            default = f"`{value if isinstance(value, str) else json.dumps(value)}`"
        choices = ", ".join(_choices(field.annotation))
        meaning = f"One of {choices}. " * ("," in choices) + field.description.replace("\n", " ")
        rows.append(f"| `{key}` | {default} | {meaning.replace('|', '&#124;')} |\n")
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    print(reference(), end="")
