"""`raysft eval`: the blind test again, on another file or with other settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.blind.display import show_blind_test
from orchestrator.blind.exam import PREDICTIONS_FILE, Exam, TrainingAnswers
from orchestrator.config.loading import load, parse_overrides
from orchestrator.config.schema import REDACTED
from orchestrator.data.cache import key_of
from orchestrator.data.preparation import prepare_test
from orchestrator.data.template import ChatTemplate
from orchestrator.errors import InputError
from orchestrator.model import open_model
from orchestrator.planning.checks import missing_software, refuse_missing
from orchestrator.pool.pool import Pool
from orchestrator.run.files import write_json
from orchestrator.run.folder import RunFolder
from orchestrator.terminal import Terminal

SCORES_FORMAT = 1
CHANGEABLE = (
    "data.test",
    "data.skip_bad_rows",
    "blind_test",
    "parallel",
    "env",
    "model.path",
    "model.dtype",
)


def evaluate_run(
    path: Path, overrides: Sequence[str] | Mapping[str, Any], terminal: Terminal
) -> dict[str, Any]:
    folder = RunFolder(path.absolute())
    record = folder.read_record()
    if record is None:
        raise InputError(
            f"{path} is not a run: it has no record.json. Name the folder <output>/<name>."
        )
    for key in parse_overrides(overrides):
        if not f"{key}.".startswith(tuple(f"{allowed}." for allowed in CHANGEABLE)):
            raise InputError(f"eval cannot change {key}. It takes {', '.join(CHANGEABLE)}.")
    stored = record["config"]
    env = {name: value for name, value in stored["env"].items() if value != REDACTED}
    config = load({**stored, "env": env}, overrides)
    result = folder.result(full=config.lora is None)
    if not result.is_dir():
        raise InputError(f"{path} has no {result.name}/ yet. Run `raysft train` first.")
    if config.parallel.engine == "auto":
        raise InputError(
            "eval cannot choose a layout. Name an engine, such as parallel.engine=fsdp."
        )
    refuse_missing(missing_software(config))

    model = open_model(config, terminal, record["model"]["revision"])
    if model.fingerprint() != record["model"]["fingerprint"]:
        raise InputError(
            f"model.path: {config.model.path} is not the base that this run was trained on."
        )
    model.template = ChatTemplate.load(model.spec.folder, config.model, record["template"]["text"])
    test = prepare_test(config, model, terminal)
    if test is None:
        raise InputError(
            f"{path} was trained without data.test. Name a test file with --data FILE."
        )
    exam = Exam(config, model, test, TrainingAnswers(**record["training_answers"]), terminal)

    settings = config.recorded()["blind_test"]
    digest = key_of(test.key, settings, config.model.dtype, record["best"])[:8]
    destination = folder.path / "evals" / f"{test.sources[0].stem}-{digest}"
    with folder.locked(), Pool(config, model, folder.staging, terminal) as pool:
        destination.mkdir(parents=True, exist_ok=True)
        scores = {
            "format": SCORES_FORMAT,
            **exam.take(pool, result, folder.staging, destination),
            "data": test.summary(),
            "settings": settings,
            "predictions": str(destination / PREDICTIONS_FILE),
        }
        write_json(destination / "scores.json", scores)
    show_blind_test(scores, terminal)
    terminal.say(f"Answers and scores: {destination}", "bold")
    return scores
