"""What a run delivered, and the base that it belongs to: where `eval`, `chat` and `export` start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.loading import load, parse_overrides
from orchestrator.config.schema import REDACTED, Config
from orchestrator.data.template import ChatTemplate
from orchestrator.errors import InputError
from orchestrator.model import Model, open_model
from orchestrator.run.folder import RunFolder
from orchestrator.terminal import Terminal


@dataclass(frozen=True)
class Result:
    folder: RunFolder
    record: dict[str, Any]
    config: Config

    @property
    def full(self) -> bool:
        return self.config.lora is None

    @property
    def weights(self) -> Path:
        """adapter/, or model/."""
        return self.folder.result(full=self.full)

    def open_base(self, terminal: Terminal) -> Model:
        """With the template as it was trained. Any other model is refused."""
        config, trained = self.config, self.record["model"]
        if Path(config.model.path).is_absolute() and not Path(config.model.path).is_dir():
            raise InputError(
                f"model.path: {config.model.path} is not a folder. "
                "If the base has moved, add model.path=FOLDER."
            )
        model = open_model(config, terminal, trained["revision"])
        # A snapshot in the hub's cache, named as a folder, is still that commit.
        snapshot = model.spec.folder.name == trained["revision"]
        if not snapshot and model.fingerprint() != trained["fingerprint"]:
            commit = f" at commit {trained['revision']}" if trained["revision"] else ""
            raise InputError(
                f"model.path: {config.model.path} is not the base that this run was trained on, "
                f"which was {trained['path']}{commit}. Name that one with model.path=."
            )
        model.template = self.template(model.spec.folder)
        return model

    def template(self, tokenizer_folder: Path) -> ChatTemplate:
        return ChatTemplate.load(
            tokenizer_folder, self.config.model, self.record["template"]["text"]
        )

    def warn_if_unfinished(self, terminal: Terminal) -> None:
        if self.record["status"] != "finished" and (best := self.record["best"]):
            terminal.warn(
                f"{self.folder.path} has not finished. This is its best so far, step {best['step']}."
            )


def open_result(
    path: Path,
    overrides: Sequence[str] | Mapping[str, Any],
    command: str,
    changeable: tuple[str, ...],
) -> Result:
    """`path` is a run's folder or a sweep's, or the adapter/ or model/ in one."""
    folder = RunFolder(path.absolute())
    if path.name in ("adapter", "model") and not folder.record_file.exists():
        folder = RunFolder(folder.path.parent)
    record = folder.read_record()
    if record is None and folder.sweep_file.exists():
        raise InputError(f"{path} is a sweep with no winner yet. Run `raysft sweep` to its end.")
    if record is None or not {"config", "model", "template", "status", "best"} <= record.keys():
        raise InputError(
            f"{path} is not a run: it has no run's record.json. Name the folder <output>/<name>; "
            "`raysft runs` lists them."
        )
    for key in parse_overrides(overrides):
        if not f"{key}.".startswith(tuple(f"{allowed}." for allowed in changeable)):
            raise InputError(f"{command} cannot change {key}. It takes {', '.join(changeable)}.")
    stored = record["config"]
    env = {name: value for name, value in stored["env"].items() if value != REDACTED}
    result = Result(folder, record, load({**stored, "env": env}, overrides))
    if not result.weights.is_dir():
        raise InputError(f"{path} has no {result.weights.name}/ yet. Run `raysft train` first.")
    return result
