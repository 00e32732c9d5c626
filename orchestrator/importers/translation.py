"""From the other tool's job to the text of a config that loads."""

import re
import textwrap
from dataclasses import dataclass
from typing import Any

import yaml

from orchestrator.config import yaml_text
from orchestrator.config.environment import REDACTED, URL_PASSWORD
from orchestrator.config.keys import section_of
from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.importers.axolotl.training import carry_axolotl
from orchestrator.importers.common import carry_run
from orchestrator.importers.job import Job
from orchestrator.importers.leftovers import list_leftovers
from orchestrator.importers.llama_factory.training import carry_llama_factory
from orchestrator.importers.llama_factory.v1 import carry_v1
from orchestrator.importers.methods import carry_methods
from orchestrator.importers.reading import read_job
from orchestrator.importers.settings import Notes
from orchestrator.importers.sharding import carry_deepspeed_options
from orchestrator.importers.swift.training import carry_megatron, carry_swift
from orchestrator.importers.trackers import carry_trackers
from orchestrator.wording import printable

KNOWN_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|ms-[0-9a-f]{8}-[0-9a-f-]{27})")
LINE_BREAK = re.compile("[\n\u2028\u2029\ufeff\ufffe\uffff]")
TRANSLATORS = {
    "LLaMA-Factory": carry_llama_factory,
    "LLaMA-Factory v1": carry_v1,
    "swift sft": carry_swift,
    "megatron sft": carry_megatron,
    "Axolotl": carry_axolotl,
}


@dataclass(frozen=True)
class Imported:
    config: str
    """YAML, without the report."""
    report: list[str]

    def with_comments(self) -> str:
        return "".join(f"# {line}".rstrip() + "\n" for line in self.report) + "\n" + self.config


def import_job(given: str, workers: int | None = None) -> Imported:
    """`given` is a file, `-` for standard input, or a command line."""
    try:
        return translate(read_job(given), workers)
    except InputError as error:
        raise InputError(_without_secrets(str(error))) from None


def translate(job: Job, workers: int | None) -> Imported:
    TRANSLATORS[job.tool](job, workers)
    carry_deepspeed_options(job)
    carry_methods(job)
    carry_run(job)
    carry_trackers(job)
    list_leftovers(job)
    tree = _in_schema_order(job.config)
    text = yaml.dump(tree, Dumper=_Dumper, sort_keys=False, width=2**20, allow_unicode=True)
    try:
        load(yaml_text.parse(text, "config").tree)
    except InputError as error:
        problems = re.sub(r"(?m)^config(:\d+)?: ", "", str(error))
        raise InputError(f"{job.settings.source}: gives a config in which {problems}") from None
    return Imported(text, _report(job.tool, job.settings.notes))


def _in_schema_order(config: dict[str, Any]) -> dict[str, Any]:
    tree = {name: config[name] for name in Config.model_fields if name in config}
    for name, section in tree.items():
        if kind := section and section_of(Config.model_fields[name]):
            tree[name] = {key: section[key] for key in kind.model_fields if key in section}
    return tree


def _report(tool: str, notes: Notes) -> list[str]:
    lines = [f"Imported from {tool}.", *(f"- {text}" for text in dict.fromkeys(notes.remarks))]
    if notes.lost:
        lines += ["", "Not carried over:", *(f"- {text}" for text in dict.fromkeys(notes.lost))]
    if notes.needless:
        names = ", ".join(dict.fromkeys(notes.needless))
        lines += ["", "Not carried over, with no effect on what is learned:"]
        lines += textwrap.wrap(names, 98, initial_indent="  ", subsequent_indent="  ")
    # A line break in a key's name must not end the comment.
    return [LINE_BREAK.sub(" ", printable(_without_secrets(line))) for line in lines]


class _Dumper(yaml_text.Dumper):
    """As people write a config: 3 and not 3.0, and a list of names on one line."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, float) and data.is_integer() and abs(data) < 1e15:
            return self.represent_int(int(data))
        if isinstance(data, list):
            short = not any(isinstance(item, dict) or "/" in str(item) for item in data)
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=short)
        return super().represent_data(data)


def _without_secrets(text: str) -> str:
    """The last line of defence: the values of keys that are not carried over are never quoted."""
    return KNOWN_TOKEN.sub(REDACTED, URL_PASSWORD.sub(f"://{REDACTED}@", text))
