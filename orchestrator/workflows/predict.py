"""`raysft predict`: a run's answers to a file of prompts. The same command again goes on."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.loading import parse_overrides
from orchestrator.data.cache import key_of
from orchestrator.data.preparation import prepare_test
from orchestrator.errors import InputError
from orchestrator.evaluation.eval_sets import EvalSet, without_references
from orchestrator.evaluation.examples import read_examples
from orchestrator.evaluation.memory import MemoryPlanner
from orchestrator.evaluation.predictions import Example, Prediction
from orchestrator.evaluation.predictor import Predictor
from orchestrator.files.atomic import write_atomically
from orchestrator.pool.pool import Pool
from orchestrator.pool.protocol import NewPool
from orchestrator.runs.output import place_of
from orchestrator.training.retries import Retries
from orchestrator.workflows.evaluate import CHANGEABLE, LONGEST_STEM, opened_result
from trainers.job import Sampling

NEW_TOKENS = 512


def predict_run(
    run: str | PathLike[str],
    prompts: str | PathLike[str],
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    sampling: Sampling,
    max_new_tokens: int = NEW_TOKENS,
    base: bool = False,
    new_pool: NewPool = Pool,
) -> str:
    """Gives the place of the answers."""
    given = {"data.test": prompts, **parse_overrides(overrides)}
    with opened_result(run, given, "predict", CHANGEABLE) as (result, mirror):
        config, folder, model = result.config, result.folder, result.open_base()
        split = prepare_test(config, model)
        assert split is not None
        examples = read_examples(split, model.template, model.positions, every_turn=False)
        weights, record = None if base else result.weights, result.record
        files = [] if base else sorted(filter(Path.is_file, result.weights.rglob("*")))
        edits = [file.stat().st_mtime_ns for file in files] * result.edited
        version = None if base else [record.best and record.best.document(), edits]
        digest = key_of(split.key, asdict(sampling), max_new_tokens, config.model.dtype, version)
        name = f"{split.sources[0].stem[:LONGEST_STEM]}-{digest[:8]}"
        done = folder.path / "predictions" / f"{name}.jsonl"
        with folder.locked():
            if not done.exists():
                limit = _within_positions(max_new_tokens, examples, model.positions)
                asked = EvalSet(
                    "prompts", "", split, list(map(without_references, examples)), limit
                )
                with new_pool(config, model, mirror=mirror) as pool:
                    predictor = Predictor(
                        MemoryPlanner(config, model), pool, folder.staging, sampling
                    )
                    _answer_all(predictor, asked, weights, done)
        place = place_of(done, mirror)
        events.say(f"{len(examples):,} answers: {place}", "strong")
        return place


def _within_positions(limit: int, examples: list[Example], positions: int | None) -> int:
    longest = max(examples, key=lambda example: len(example.prompt_tokens))
    if positions and (room := positions - len(longest.prompt_tokens)) < limit:
        raise InputError(
            f"{longest.source} leaves room for {room:,} new tokens in the model's {positions:,} "
            f"positions. Shorten it, or give --max-new-tokens {room}."
        )
    return limit


def _answer_all(predictor: Predictor, asked: EvalSet, weights: Path | None, done: Path) -> None:
    """Each batch reaches the disk as it comes. The whole file, in order, takes their place at the end."""
    (unfinished := done.with_suffix(".unfinished")).parent.mkdir(exist_ok=True)
    lines = _lines_in(unfinished)
    if lines:
        events.say(f"Going on after {len(lines):,} answers.")
    write_atomically(unfinished, "".join(lines.values()))

    def keep(answers: list[Prediction]) -> None:
        lines.update(new := {one.example.row: _line(one) for one in answers})
        with unfinished.open("a", encoding="utf-8") as file:
            file.writelines(new.values())

    def answer_the_rest() -> None:
        left = [example for example in asked.examples if example.row not in lines]
        predictor.answer(replace(asked, examples=left), weights, keep)

    def recover(error: Exception, _pause: float) -> None:
        predictor.pool.release()
        events.say(f"{str(error).rstrip('.')}. Trying again.")

    Retries(predictor.config.parallel.retries).run(answer_the_rest, recover, lambda: len(lines))
    write_atomically(done, "".join(lines[row] for row in sorted(lines)))
    unfinished.unlink()


def _line(answer: Prediction) -> str:
    example = answer.example
    line = {"row": example.row, "source": example.source, "id": example.record.get("id")}
    line |= {"prompt": example.prompt, "answer": answer.raw_text, "cut_off": answer.cut_off}
    return json.dumps(line, ensure_ascii=False, default=str) + "\n"


def _lines_in(file: Path) -> dict[int, str]:
    """Without the one that a kill may have cut short."""
    lines = {}
    with suppress(FileNotFoundError), file.open(encoding="utf-8", errors="replace") as stored:
        for line in stored:
            with suppress(ValueError, LookupError, TypeError):
                lines[json.loads(line)["row"]] = line.rstrip("\n") + "\n"
    return lines
