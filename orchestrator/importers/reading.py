"""From a file or a command line to the job that it describes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from orchestrator.config import yaml_text
from orchestrator.errors import InputError
from orchestrator.files.text import read_small_text
from orchestrator.importers.commands import (
    FLAG,
    TRAINING,
    Invocation,
    invocation_in,
    read_flags,
    value_of,
)
from orchestrator.importers.common import ONLY_TUNING
from orchestrator.importers.files import SearchPath
from orchestrator.importers.job import Job, Tool
from orchestrator.importers.settings import Notes, Settings
from orchestrator.importers.shell.expansion import Word
from orchestrator.importers.shell.script import Script

KEY_FILES = (".yaml", ".yml", ".json")
STARTS_WITH_KEYS = re.compile(r"(?:[ \t]*(?:#.*|---)?\n)*+[ \t]*(?:\{\s*\"|[\"']?\w+[\"']? *:\s)")
MEGATRON_KEYS = (
    "micro_batch_size", "global_batch_size", "train_iters", "lr", "lr_warmup_fraction",
    "tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size",
)  # fmt: skip


def read_job(given: str) -> Job:
    """`given` is a file, `-` for standard input, or a command line."""
    if not os.path.lexists(given) and re.search(r"\s--\w|\s(sft|train|rlhf|pt)\s", given):
        return job_of(given, "command", None)
    if given == "-":
        return job_of(read_small_text(Path("/dev/stdin")), "input", None)
    return job_of(read_small_text(Path(given)), given, Path(given))


def job_of(text: str, source: str, file: Path | None) -> Job:
    if not source.lower().endswith(KEY_FILES) and not STARTS_WITH_KEYS.match(text):
        return _from_script(text, source, file)
    settings = Settings(source, Notes())
    settings.add_file(text, source)
    if re.search(r"^#.*\baccelerate launch\b", text, re.MULTILINE):
        settings.notes.remarks.append(
            "A comment starts this file with `accelerate launch`, whose config holds the FSDP "
            "settings and the number of GPUs. Import that command to carry them over."
        )
    environment = settings.section("ENV", prefix="")
    return Job(
        _tool_of(settings), settings, SearchPath(file), environment, None, settings.beside(source)
    )


def _tool_of(settings: Settings) -> Tool:
    if "base_model" in settings:
        return "Axolotl"
    if any(key in settings for key in ("model_name_or_path", "finetuning_type", "stage")):
        return "LLaMA-Factory"
    if "train_dataset" in settings:
        return "LLaMA-Factory v1"
    if isinstance(settings.peek("model"), dict):
        raise InputError(f"{settings.source}: looks like a raysft config already.")
    if "distributed_type" in settings or "zero_optimization" in settings:
        raise InputError(
            f"{settings.source}: is a config of Accelerate or DeepSpeed. Import the training "
            "config or the command that names it."
        )
    if not any(key in settings for key in ("model", "dataset", "rlhf_type")):
        raise InputError(
            f"{settings.source}: has none of Axolotl's base_model, LLaMA-Factory's "
            "model_name_or_path and ms-swift's model."
        )
    return "megatron sft" if any(key in settings for key in MEGATRON_KEYS) else "swift sft"


def _from_script(text: str, source: str, file: Path | None) -> Job:
    script, notes = Script(text, source, file), Notes()
    job, others, just_found = None, [], False
    for command in script.commands():
        first = command.words[0]
        if just_found and FLAG.fullmatch(first.text):
            raise InputError(
                f"{source}:{first.line}: this flag never reaches the command. End the line before "
                "with a backslash, with no space, comment or empty line after it."
            )
        just_found = False
        if first.text in ("source", ".", "eval") and job is None:
            notes.lost.append(
                f"{source}:{first.line}: whatever `{first.text}` sets: it is not run."
            )
        elif found := invocation_in(command.words):
            if job is None and found.action in TRAINING:
                environment = script.environment(command) | found.assigned
                job = _job(
                    found, environment, Settings(source, notes), SearchPath(file, script.folder)
                )
                just_found = True
                notes.remarks += [
                    f"{source}:{line}: ${name} is not set in the script, so its default is taken."
                    for name, line in script.expander.defaulted.items()
                ]
            else:
                others.append(found)
    if job is None and others:
        other = next((o for o in others if o.action == "pt"), others[0])
        raise InputError(f"{source}:{other.line}: runs `{other.name}`; {ONLY_TUNING}.")
    if job is None:
        raise InputError(
            f"{source}: holds no `llamafactory-cli train`, `swift sft`, `megatron sft` or "
            "`axolotl train` command."
        )
    notes.lost += [
        f"{source}:{other.line}: `{other.name}`: only the first command that fine-tunes is imported."
        for other in others
    ]
    return job


def _job(
    found: Invocation, variables: dict[str, Word], settings: Settings, paths: SearchPath
) -> Job:
    source, words = settings.source, found.arguments
    if words and words[0].text == "--config":
        words = words[1:]
    if words and not words[0].text.startswith("--") and words[0].text.endswith(KEY_FILES):
        where = f"{source}:{words[0].line}"
        named = Settings(where, settings.notes, values={"the config": value_of(words[0])})
        _add_file(settings, paths.require(named, "the config", named.text("the config")))
        words = _past_overrides(words[1:], settings)
    read_flags(words, settings, source)
    if found.action == "rlhf" and "rlhf_type" not in settings:
        settings.add("rlhf_type", "dpo", f"{source}:{found.line}")
    environment = settings.section("ENV", prefix="")
    for name, word in variables.items():
        environment.add(name, value_of(word), f"{source}:{word.line}")
    flags = settings.beside(source)
    read_flags(found.launcher_arguments, flags, source)
    if "config_file" in flags:
        _add_file(flags, paths.require(flags, "config_file", flags.text("config_file")))
        read_flags(found.launcher_arguments, flags, source)  # They outrank the file.
    elif found.launcher == "accelerate":
        settings.notes.remarks.append("Accelerate's default config, if you have one, is not read.")
    newer = found.tool == "LLaMA-Factory" and "train_dataset" in settings
    tool = "LLaMA-Factory v1" if newer else found.tool
    return Job(tool, settings, paths, environment, found.launcher, flags)


def _add_file(settings: Settings, path: Path) -> None:
    shown = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    settings.add_file(read_small_text(path), shown)


def _past_overrides(words: Sequence[Word], settings: Settings) -> list[Word]:
    """LLaMA-Factory takes `key=value` after its file."""
    for at, word in enumerate(words):
        if not (found := re.fullmatch(r"([A-Za-z_][\w.]*)=(.*)", word.text, re.DOTALL)):
            return list(words[at:])
        where = f"{settings.source}:{word.line}"
        value = value_of(Word(found[2], word.line, word.unknown))
        if isinstance(value, str) and value.startswith(("[", "{")):
            value = yaml_text.parse(value, where).tree
        section, _, key = found[1].partition(".")
        if key and isinstance(outer := settings.peek(section), dict) and not word.unknown:
            settings.add(section, outer | {key: value}, where)
        else:
            settings.add(found[1], value, where)
    return []
