"""The names in `dataset` and `eval_dataset`, looked up in dataset_info.json."""

from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.files.text import read_small_json
from orchestrator.importers import common
from orchestrator.importers.files import NOT_FOUND, SearchPath, local
from orchestrator.importers.job import Job
from orchestrator.importers.settings import Settings

CATALOGUE = "dataset_info.json"
COLUMNS = {
    "alpaca": {
        "prompt": "prompt", "query": "input", "response": "response",
        "history": "history", "system": "system", "tools": "tools",
    },
    "sharegpt": {"messages": "messages", "system": "system", "tools": "tools"},
}  # fmt: skip
# The names that raysft's reader takes in the same sense.
TAGS = {
    "role_tag": ("from", "role"),
    "content_tag": ("value", "content"),
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant", "chatgpt", "bot", "model", "ai"),
    "observation_tag": ("observation", "tool", "tool_response", "function_response"),
    "function_tag": ("function_call", "tool_call"),
    "system_tag": ("system", "developer"),
}


def carry_datasets(job: Job) -> None:
    settings = job.settings
    if not settings.names("dataset"):
        raise settings.refusal(
            "dataset", f"is missing, so this trains nothing; {common.ONLY_TUNING}"
        )
    catalogue, most = _Catalogue(job), settings.whole("max_samples")
    for split, key in (("train", "dataset"), ("validation", "eval_dataset")):
        sources = [catalogue.source(key, name) for name in settings.names(key)]
        for source in sources if most else ():
            limit = "sample" if "sample" in source else "rows"
            source[limit] = min(most, source.get(limit, most))
        if split == "train":
            _carry_mix(job, sources)
        common.add_sources(job, split, sources)
    common.carry_hold_out(job, "val_size")


def _carry_mix(job: Job, sources: list[dict[str, Any]]) -> None:
    settings = job.settings
    strategy, shares = settings.choice("mix_strategy", "concat"), settings.names("interleave_probs")
    if strategy in ("concat", "interleave_once") or len(sources) == 1:
        return
    common.carry_weights(job, "interleave_probs", shares or ["1"] * len(sources), sources)
    if strategy != "interleave_over":
        job.put("data.mix", "down")


class _Catalogue:
    def __init__(self, job: Job) -> None:
        self._settings = settings = job.settings
        self._paired = bool(job.get("train.objective"))
        self._folder = local(settings, "dataset_dir", settings.text("dataset_dir", "data"))
        self._remote = self._folder.removeprefix("REMOTE:") if "REMOTE:" in self._folder else ""
        self._file = None if self._folder == "ONLINE" else self._find(job.paths)
        self._entries = read_small_json(self._file) if self._file else {}
        if not isinstance(self._entries, dict):
            raise InputError(f"{self._file}: should map the datasets' names to their descriptions.")

    def _find(self, paths: SearchPath) -> Path | None:
        if self._remote and (cached := _in_hub_cache(self._remote)):
            return cached
        found = paths.find(f"{'data' if self._remote else self._folder}/{CATALOGUE}")
        if "dataset_dir" not in self._settings or self._remote:
            found = found or paths.find(CATALOGUE)
        if not found and not self._remote:
            raise self._settings.refusal(
                "dataset", f"needs {self._folder}/{CATALOGUE}, which {NOT_FOUND}"
            )
        if self._remote:
            self._settings.lose(
                "dataset_dir",
                f"its {CATALOGUE} is on the hub, and importing downloads nothing. "
                f"{found or 'A subset for each name'} stands in, so check data.train",
            )
        return found

    def source(self, key: str, name: str) -> dict[str, Any]:
        local(self._settings, key, name)
        if name not in self._entries and self._remote:
            return {"hub": self._remote, "subset": name}
        if self._file is None:
            return {"hub": name} | ({} if self._paired else {"format": "alpaca"})
        if not isinstance(self._entries.get(name), dict):
            raise self._settings.refusal(key, f"names {name[:80]}, which {self._file} lacks")
        entry = self._settings.beside(CATALOGUE, f"{name}.", self._entries[name])
        return _place(entry, self._file.parent) | _layout(entry, self._paired)


def _in_hub_cache(repository: str) -> Path | None:
    try:
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(repository, CATALOGUE, repo_type="dataset")
    except (ImportError, OSError, ValueError):
        return None
    return Path(cached) if isinstance(cached, str) else None


def _place(entry: Settings, folder: Path) -> dict[str, Any]:
    hubs = [key for key in ("hf_hub_url", "ms_hub_url", "om_hub_url") if entry.text(key)]
    subset, split = entry.text("subset"), entry.text("split", "train")
    source: dict[str, Any]
    if hubs:
        source = {"hub": local(entry, hubs[0], entry.text(hubs[0]))}
        source |= {"subset": subset} if subset else {}
        source |= {"split": split}
        if hubs[0] != "hf_hub_url":
            entry.lose(hubs[0], "raysft reads the Hugging Face hub; check that the id is there too")
    elif name := entry.text("file_name"):
        path = folder / local(entry, "file_name", name)
        source = {"path": SearchPath(None).expect(entry, "file_name", str(path))}
    else:
        key = entry.spelling("file_name", "script_url", "cloud_file_name")
        problem = "is not read by raysft" if key in entry else "is missing"
        raise entry.refusal(key, f"{problem}; give the rows as a file or a hub dataset")
    if rows := entry.whole("num_samples"):
        source["sample"] = rows
        entry.remark("num_samples", "raysft repeats no row, if there are fewer")
    return source


def _layout(entry: Settings, paired: bool) -> dict[str, Any]:
    columns, tags = entry.section("columns"), entry.section("tags")
    for key in ("images", "videos", "audios"):
        if key in columns:
            raise columns.refusal(key, f"is set, and {common.TEXT_ONLY}")
    if entry.flag("ranking") != paired:
        needed = "needs `stage: dpo`" if not paired else "should be true for `stage: dpo`"
        raise entry.refusal("ranking", f"marks preference data, and {needed}")
    if "kto_tag" in columns:
        raise columns.refusal("kto_tag", f"marks single rated answers; {common.ONLY_TUNING}")
    kind = entry.choice("formatting", "alpaca")
    if kind not in ("alpaca", "sharegpt", "openai"):
        raise entry.refusal("formatting", "should be alpaca, sharegpt or openai")
    names = COLUMNS["alpaca" if kind == "alpaca" else "sharegpt"]
    names = names | {"chosen": "chosen", "rejected": "rejected"} if paired else names
    named = {ours: columns.text(theirs) for theirs, ours in names.items() if columns.text(theirs)}
    if "prompt" in named and "response" not in named and not paired:
        raise columns.refusal(
            "response", f"is missing, as in pretraining data; {common.ONLY_TUNING}"
        )
    for key, usual in TAGS.items():
        if tags.choice(key, usual[0]) not in usual:
            tags.lose(key, f"raysft knows {' and '.join(usual[:2])} here; rename it in the rows")
    layout: dict[str, Any] = {"format": "messages" if kind == "openai" else kind}
    return layout | ({"columns": named} if named else {})
