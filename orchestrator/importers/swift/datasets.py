"""ms-swift's `[hf::]NAME_OR_PATH[:SUBSET/SUBSET][#ROWS]`, and its column mappings."""

import re
from pathlib import Path
from typing import Any

from orchestrator.files.text import read_small_json
from orchestrator.importers import common
from orchestrator.importers.files import SearchPath, local, looks_like_a_path
from orchestrator.importers.job import Job
from orchestrator.importers.settings import Settings
from orchestrator.importers.swift.hub_ids import dataset_ids, hub_subsets

SYNTAX = re.compile(r"(?:(hf|ms)::)?(.*?)(?::([^:#]*))?(?:#(\d{1,9}))?", re.IGNORECASE | re.DOTALL)
DATA_FILE = re.compile(r".*\.(jsonl?|csv|tsv|txt|parquet|gz)", re.IGNORECASE)
SELF_COGNITION = re.compile(r"((swift|modelscope)/)?self-cognition")
COLUMNS = {
    **dict.fromkeys(("query", "prompt", "instruction", "question", "problem"), "prompt"),
    **dict.fromkeys(("response", "answer", "output", "solution", "completion"), "response"),
    **dict.fromkeys(("messages", "conversation", "conversations"), "messages"),
    **dict.fromkeys(("system", "system_prompt"), "system"),
    **{name: name for name in ("input", "history", "tools")},
}


def on_hugging_face(job: Job) -> bool:
    by_variable = job.environment.flag("USE_HF")
    return job.settings.flag("use_hf") or by_variable


def carry_datasets(job: Job) -> None:
    settings = job.settings
    if not settings.items("dataset"):
        if "cached_dataset" in settings:
            raise settings.refusal("cached_dataset", "holds tokens; name their rows in `dataset`")
        raise settings.refusal(
            "dataset", f"is missing, so this trains nothing; {common.ONLY_TUNING}"
        )
    registered, columns = _registered(job), _columns(settings)
    for split, key in (("train", "dataset"), ("validation", "val_dataset")):
        sources = [
            s for given in settings.items(key) for s in _sources(job, key, given, registered)
        ]
        if any("sample" in source for source in sources):
            settings.remark(key, "for #N raysft repeats no row, if there are fewer")
        if split == "train" and (shares := settings.names("interleave_prob")):
            common.carry_weights(job, "interleave_prob", shares, sources)
            if settings.choice("stopping_strategy") != "all_exhausted":
                job.put("data.mix", "down")
        common.add_sources(job, split, sources)
    job.put_if_set("data.columns", columns)
    common.carry_hold_out(job, "split_dataset_ratio")


def _sources(
    job: Job, key: str, given: str, registered: dict[str, dict[str, Any]]
) -> list[dict[str, Any]]:
    settings = job.settings
    if given not in registered and (found := job.paths.find(local(settings, key, given))):
        return [{"path": str(found)}]
    parts = SYNTAX.fullmatch(given)
    assert parts is not None
    hub, name, subsets, rows = parts.groups()
    names = [subset.strip() for subset in (subsets or "").split("/") if subset.strip()]
    if name in registered:
        source = registered[name]
    elif SELF_COGNITION.fullmatch(name) and not job.paths.find(name):
        source, names = _self_cognition(job, key, names), []
    elif job.paths.find(name) or looks_like_a_path(name) or DATA_FILE.fullmatch(name):
        source = {"path": job.paths.expect(settings, key, name)}
    elif (hub or "").lower() == "hf" or (not hub and on_hugging_face(job)):
        source = {"hub": name}
    elif other := dataset_ids().get(name):
        source = {"hub": other}
        settings.remark(key, f"ModelScope's {name} is {other} on Hugging Face")
    else:
        source = {"hub": name}
        settings.lose(key, f"{name} is a ModelScope id; check that Hugging Face has it too")
    if "hub" in source:
        sources = [source | ({"subset": n} if n else {}) for n in hub_subsets(name, names)]
    else:
        sources = [source | {"path": _subfolder(job, key, source["path"], n)} for n in names]
    sources = sources or [dict(source)]
    if rows and int(rows):
        for index, each in enumerate(sources):
            each["sample"] = max(1, (int(rows) + index) // len(sources))
    return sources


def _self_cognition(job: Job, key: str, subsets: list[str]) -> dict[str, Any]:
    """Its subsets are no files: they are ways in which ms-swift rewrites the same rows."""
    settings, hub = job.settings, "modelscope/self-cognition"
    if "qwen3" in subsets:
        settings.lose(key, "the subset qwen3 adds /no_think to each prompt, and raysft does not")
    if "model_name" not in settings and "model_author" not in settings:
        return {"hub": hub}
    # With the hub's rows as they are, the model would learn to call itself {{NAME}}.
    path = job.paths.absolute("self-cognition.jsonl")
    settings.lose(
        settings.spelling("model_name", "model_author"),
        f"raysft fills no placeholders. Before training, save the rows of {hub} as {path}, "
        "with {{NAME}} and {{AUTHOR}} replaced",
    )
    return {"path": str(path)}


def _subfolder(job: Job, key: str, folder: str, subset: str) -> str:
    if subset == "default":
        return folder
    if job.paths.find(folder) and not job.paths.find(f"{folder}/{subset}"):
        problem = f"names the subset {subset[:40]}, which is no folder in {folder}. Name its files"
        raise job.settings.refusal(key, problem)
    return str(Path(folder, subset))


def _columns(settings: Settings) -> dict[str, str]:
    """Theirs map the file's names to the tool's, and ours the other way."""
    columns = {}
    for in_file, meaning in settings.mapping("columns").items():
        if str(meaning) in COLUMNS:
            columns[COLUMNS[str(meaning)]] = str(in_file)
        else:
            settings.lose("columns", f"raysft has no use for the column {str(in_file)[:40]}")
    return columns


def _registered(job: Job) -> dict[str, dict[str, Any]]:
    """The sources that `custom_dataset_info` gives a name."""
    settings = job.settings
    sources: dict[str, dict[str, Any]] = {}
    for file in settings.items("custom_dataset_info"):
        path = job.paths.require(settings, "custom_dataset_info", file)
        entries = read_small_json(path)
        if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise settings.refusal("custom_dataset_info", "should name a JSON list of datasets")
        for described in entries:
            entry = settings.beside(path.name, values=described)
            keys = ("dataset_path", "hf_dataset_id", "ms_dataset_id", "dataset_name")
            names = [local(entry, key, entry.text(key)) for key in keys]
            source: dict[str, Any] = {"hub": names[1] or names[2]}
            if names[0]:
                beside = str(path.parent / names[0])
                source = {"path": SearchPath(None).expect(entry, "dataset_path", beside)}
            if columns := _columns(entry):
                source["columns"] = columns
            sources |= dict.fromkeys(filter(None, names), source)
    return sources
