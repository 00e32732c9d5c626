"""The entries of `datasets` and `test_datasets`, and the template that they are written with."""

import re
from typing import Any

from orchestrator.importers import common
from orchestrator.importers.files import local, looks_like_a_path
from orchestrator.importers.job import Job
from orchestrator.importers.reasoning import THINKING
from orchestrator.importers.settings import Settings

# By Axolotl's `type`. raysft recognises the rows of the others that are listed.
FORMATS = {"alpaca": "alpaca", "completion": "text"}
RECOGNISED = re.compile(
    r"alpaca:\w+|alpaca_chat|sharegpt|chat_template(\.(default|argilla(_chat)?))?|(chatml|llama3)\.(ultra|intel|argilla(_chat)?|prompt_pairs)"
)
FIELDS = {
    "field_messages": "messages", "field_tools": "tools", "field_system": "system", "field": "text",
    "field_instruction": "prompt", "field_prompt": "prompt", "field_input": "input",
    "field_output": "response", "field_chosen": "chosen", "field_rejected": "rejected",
}  # fmt: skip
# The names within a turn, which raysft's reader takes in the same sense.
TURN_NAMES = {
    "role", "from", "content", "value", "thinking", "reasoning_content", "system", "user", "human",
    "assistant", "gpt", "model", "tool",
}  # fmt: skip
TURN_KEYS = (
    "message_property_mappings", "message_field_role", "message_field_content", "roles", "field_thinking",
    "template_thinking_key",
)  # fmt: skip
SPLIT = re.compile(r"(\w+)(?:\[:(\d{1,9})(%?)\])?")
LOADERS, DATA_FILE = (
    ("json", "csv", "parquet", "arrow", "text"),
    re.compile(r".*\.(jsonl?|csv|parquet|arrow|txt)"),
)


def carry_datasets(job: Job) -> None:
    settings, kinds = job.settings, set()
    for split, key in (("train", "datasets"), ("validation", "test_datasets")):
        entries = settings.value(key) or []
        listed = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
        if not listed or (split == "train" and not entries):
            raise settings.refusal(key, "should list the datasets, each with a `path` and a `type`")
        sources = []
        for values in entries:
            entry = settings.beside(settings.where(key), f"{key}.", values)
            layout = _layout(entry, paired=bool(job.get("train.objective")))
            sources += [place | layout for place in _places(job, entry, split)]
            kinds.add(str(entry.peek("type")))
        common.add_sources(job, split, sources)
    common.carry_hold_out(job, "val_set_size")
    job.put("data.max_length", settings.whole("sequence_len", 512, least=2))
    job.put(
        "data.overlong",
        "truncate" if settings.choice("excess_length_strategy") == "truncate" else "drop",
    )
    job.put_if_set("data.system", settings.text("default_system_message"))
    if kinds == {"completion"}:
        job.put("data.overlong", "truncate")
        settings.lose(
            "datasets", "Axolotl cuts a long text into several rows, and raysft keeps its beginning"
        )
    _carry_template(job, kinds)


def _places(job: Job, entry: Settings, split: str) -> list[dict[str, Any]]:
    if not (path := entry.text("path")):
        raise entry.refusal("path", "is missing")
    entry.skip("ds_type")
    if not (part := SPLIT.fullmatch(entry.text("split", "train"))):
        raise entry.refusal(
            "split", "should be a split's name, or its beginning, as in train[:20%]"
        )
    limit: dict[str, Any] = {"rows": int(part[2])} if part[2] and not part[3] else {}
    if part[3] and int(part[2]) < 100:
        limit = {"sample": int(part[2]) / 100}
        entry.remark("split", "raysft draws that share at random, and not from the beginning")
    files = entry.items("data_files")
    if path.startswith(("s3://", "gs://")):
        return [{"path": path, **limit}]
    if (
        path in LOADERS
        or DATA_FILE.fullmatch(path)
        or looks_like_a_path(path)
        or job.paths.find(path)
    ):
        key = "data_files" if files else "path"
        if "rows" in limit and len(files) > 1:
            entry.lose("split", "raysft takes so many rows of each file, and not of all together")
        return [{"path": job.paths.expect(entry, key, name), **limit} for name in files or [path]]
    if files:
        raise entry.refusal(
            "data_files", "picks files of a hub dataset. Download them, and name them in `path`"
        )
    source = {
        "hub": local(entry, "path", path),
        "subset": entry.text("name"),
        "revision": entry.text("revision"),
    }
    named = {"split": part[1]} if "split" in entry or split != "train" else {}
    return [{key: value for key, value in source.items() if value} | named | limit]


def _layout(entry: Settings, *, paired: bool) -> dict[str, Any]:
    fields, layout = entry, {}
    if isinstance(entry.peek("type"), dict):
        fields = entry.section("type")
        for key in filter(fields.__contains__, ("format", "no_input_format", "system_format")):
            fields.lose(key, "the model's chat template writes the prompt; see model.template")
        layout = {"system": system} if (system := fields.text("system_prompt")) else {}
    elif (kind := entry.text("type")) in FORMATS:
        layout = {"format": FORMATS[kind]}
    elif not RECOGNISED.fullmatch(kind):
        problem = (
            f"is {kind[:60]}, a prompt strategy that raysft does not have"
            if kind
            else "is missing, so the rows are tokens"
        )
        raise entry.refusal(
            "type", f"{problem}. Write the rows as messages, and use `type: chat_template`"
        )
    columns = {ours: name for theirs, ours in FIELDS.items() if (name := fields.text(theirs))}
    if paired and "messages" in columns:  # There they are the turns before the two answers.
        columns["prompt"] = columns.pop("messages")
    for key in filter(entry.__contains__, TURN_KEYS):
        if not _words(entry.value(key)) <= TURN_NAMES:
            entry.lose(
                key, "raysft knows the usual names of roles and fields; rename these in the rows"
            )
    if entry.items("roles_to_train") not in ([], ["assistant"], ["gpt"], ["gpt", "assistant"]):
        entry.lose("roles_to_train", "raysft trains on the assistant's turns; see train.on_prompts")
    return layout | ({"columns": columns} if columns else {})


def _words(value: Any) -> set[str]:
    inner = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    )
    return {str(value)} if inner is None else set().union(*map(_words, inner))


def _carry_template(job: Job, kinds: set[str]) -> None:
    settings = job.settings
    name = settings.text("chat_template", "tokenizer_default")
    own = settings.text("chat_template_jinja")
    if "alpaca" in kinds and not kinds <= set(FORMATS):
        settings.lose(
            "datasets", "`type: alpaca` gets the chat template too, as a run has only one"
        )
    if "alpaca" in kinds and kinds <= set(FORMATS):
        job.put("model.template", "alpaca")
        settings.remark(
            "datasets",
            "`type: alpaca` is written as Alpaca's prompt, with a row's input after its instruction. "
            "For a chat model's own template, remove model.template",
        )
    elif own and "{" not in own:
        job.put("model.template", job.paths.expect(settings, "chat_template_jinja", own))
    elif own:
        settings.lose(
            "chat_template_jinja", "save it as a .jinja file, and name that in model.template"
        )
    elif not name.startswith("tokenizer_default"):
        settings.lose(
            "chat_template",
            "the model's own chat template is used; `raysft data` shows the result. A base model that has "
            "none needs model.template",
        )
    arguments = settings.section("chat_template_kwargs")
    if "enable_thinking" in arguments:
        job.put(THINKING, arguments.flag("enable_thinking"))
