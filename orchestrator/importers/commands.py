"""Recognises the commands that start training, and reads their flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.config import yaml_text
from orchestrator.importers.job import Launcher, Tool
from orchestrator.importers.settings import Settings, Unknown
from orchestrator.importers.shell.expansion import ARGUMENTS, Word
from orchestrator.importers.shell.script import ASSIGNMENT

PROGRAMS: dict[str, Tool] = {
    "llamafactory-cli": "LLaMA-Factory",
    "lmf": "LLaMA-Factory",
    "llamafactory.cli": "LLaMA-Factory",
    "swift": "swift sft",
    "megatron": "megatron sft",
    "axolotl": "Axolotl",
}
SCRIPTS: dict[str, Tool] = {
    r"(?:src/|llamafactory/)(train|launcher)(?:_bash)?\.py$": "LLaMA-Factory",
    r"axolotl[/.]cli[/.](\w+)(?:\.py)?$": "Axolotl",
    r"swift[/.]cli[/.]_megatron[/.](\w+)(?:\.py)?$": "megatron sft",
    r"swift[/.]cli[/.](\w+)(?:\.py)?$": "swift sft",
}
LAUNCHERS: dict[str, Launcher] = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate": "accelerate",
    "deepspeed": "deepspeed",
}
TRAINING = {"sft", "rlhf", "train", "launcher"}
ONLY_MENTION = {"echo", "printf", "pip", "pip3", "grep", "pgrep", "pkill", "which", "git"}
TAKE_LISTS = {
    "dataset",
    "val_dataset",
    "target_modules",
    "modules_to_save",
    "adapters",
    "ref_adapters",
}
FLAG = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


@dataclass
class Invocation:
    tool: Tool
    action: str
    """`sft`, `rlhf`, `infer` and so on."""
    line: int
    arguments: list[Word]
    assigned: dict[str, Word]
    """By `env NAME=VALUE`."""
    launcher: Launcher | None
    launcher_arguments: list[Word]

    @property
    def name(self) -> str:
        program = (
            "llamafactory-cli" if self.tool == "LLaMA-Factory" else self.tool.split()[0].lower()
        )
        return f"{program} {self.action}"


def invocation_in(words: list[Word]) -> Invocation | None:
    """Whatever stands in front, such as `nohup`, `srun` or `uv run`, is passed over."""
    names = [word.text.lstrip("!").rpartition("/")[2] for word in words]
    if names[0] in ONLY_MENTION:
        return None
    for at, word in enumerate(words):
        following = names[at + 1] if at + 1 < len(words) else ""
        scripts = [(t, m[1]) for p, t in SCRIPTS.items() if (m := re.search(p, word.text))]
        if names[at] in PROGRAMS and re.fullmatch(r"[a-z][a-z_-]{1,11}", following):
            if following in PROGRAMS or following in LAUNCHERS:
                continue  # `conda run -n swift swift sft`
            tool, action, arguments = PROGRAMS[names[at]], following, words[at + 2 :]
        elif scripts:
            (tool, action), arguments = scripts[0], words[at + 1 :]
        else:
            continue
        start = next((i for i in range(at) if names[i] in LAUNCHERS), at)
        assigned = {
            found[1]: Word(found[3], before.line, before.unknown)
            for before in words[:start]
            if (found := ASSIGNMENT.match(before.text.lstrip("!")))
        }
        launcher = LAUNCHERS[names[start]] if start < at else None
        flags = [w for w in words[start + 1 : at] if w.text not in ("launch", "-m")]
        return Invocation(tool, action, word.line, arguments, assigned, launcher, flags)
    return None


def read_flags(words: Sequence[Word], settings: Settings, source: str) -> None:
    """`--key value ...`, `--key=value` and a bare `--key`. The last of a repeated key counts."""
    groups: list[tuple[str, int, list[Word]]] = []
    for word in words:
        if found := FLAG.fullmatch(word.text):
            attached = [] if found[2] is None else [Word(found[2], word.line, word.unknown)]
            groups.append((found[1].replace("-", "_"), word.line, attached))
        elif groups and not (word.unknown and groups[-1][2] and _may_be_flags(groups[-1][0], word)):
            groups[-1][2].append(word)
        else:
            what = word.unknown or "a word that belongs to no flag"
            settings.notes.lost.append(f"{source}:{word.line}: {what}.")
    for key, line, given in groups:
        values = [value_of(word) for word in given]
        value = values if len(values) > 1 else values[0] if values else True
        settings.add(key, value, f"{source}:{line}")


def value_of(word: Word) -> Any:
    return Unknown(word.unknown) if word.unknown else yaml_text.scalar(word.text)


def _may_be_flags(key: str, word: Word) -> bool:
    """A second value that is not known, such as `$EXTRA`, is rather more flags than more values."""
    return key not in TAKE_LISTS or word.unknown == ARGUMENTS
