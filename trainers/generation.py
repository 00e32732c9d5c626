"""Answers prompts by greedy, batched decoding, on a model that may be sharded."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from trainers.adapter import Adapter, read_spec
from trainers.engines.base import Engine
from trainers.events import Answer, Answered, Outcome, Report, WorkerError
from trainers.forward import mixed_precision
from trainers.job import AnswerJob
from trainers.prompt_prefix import PromptPrefix
from trainers.tensor_files import read_folder
from trainers.tokens import TokenFile


def answer_prompts(job: AnswerJob, engine: Engine, report: Report, cleanup: ExitStack) -> Outcome:
    ranks = engine.ranks
    if job.adapter is not None:
        _attach(job.adapter, engine, cleanup)
    engine.start([], None)
    cleanup.callback(engine.finish)
    engine.model.eval()
    # transformers fills unset options from the model's own: sampling, repetition penalties.
    cleanup.callback(setattr, engine.model, "generation_config", engine.model.generation_config)
    engine.model.generation_config = GenerationConfig()

    file = TokenFile(job.prompts)
    prompts = [file.sequence(row).prompt() for row in range(file.rows)]
    with torch.no_grad(), mixed_precision(ranks.device, engine.dtype):
        prefix = PromptPrefix(prompts, engine)
    longest_first = sorted(range(file.rows), key=lambda row: -len(prompts[row]))
    for start in range(0, file.rows, job.batch * ranks.size):
        rows = longest_first[start : start + job.batch * ranks.size][ranks.rank :: ranks.size]
        answers = []
        if rows or engine.lockstep:
            outputs = _decode(
                [prompts[row] for row in rows or longest_first[-1:]], prefix, job, engine
            )
            answers = [_answer(row, out, job) for row, out in zip(rows, outputs, strict=False)]
        report(Answered([answer for share in ranks.gather(answers) for answer in share]))
    return Outcome("completed")


def greedily(stop_tokens: Sequence[int], max_new_tokens: int) -> dict[str, Any]:
    """Options of `generate`."""
    return {
        "do_sample": False,
        "use_cache": True,
        "max_new_tokens": max_new_tokens,
        "eos_token_id": list(stop_tokens),
        "pad_token_id": stop_tokens[0],
    }


def _attach(folder: Path, engine: Engine, cleanup: ExitStack) -> None:
    adapter = Adapter(engine.model, read_spec(folder), 0, engine.ranks.device, engine.read)
    cleanup.callback(adapter.remove)
    with read_folder(folder) as stored:
        for name, parameter in adapter.parameters.items():
            if name not in stored or (value := stored[name]()).shape != parameter.shape:
                raise WorkerError(f"{folder} does not fit this base model: see {name}.")
            parameter.requires_grad_(False).copy_(value)


@torch.no_grad()
def _decode(
    prompts: list[np.ndarray], prefix: PromptPrefix, job: AnswerJob, engine: Engine
) -> list[list[int]]:
    device = engine.ranks.device
    width = max(map(len, prompts))
    input_ids = torch.full((len(prompts), width), job.stop_tokens[0])
    attention_mask = torch.zeros_like(input_ids)
    for index, prompt in enumerate(prompts):
        slots = np.r_[: prefix.length, prefix.length + width - len(prompt) : width]
        input_ids[index, slots] = torch.tensor(prompt, dtype=torch.long)
        attention_mask[index, slots] = 1
    with mixed_precision(device, engine.dtype):
        outputs = engine.model.generate(
            input_ids=input_ids.to(device),
            attention_mask=attention_mask.to(device),
            **greedily(job.stop_tokens, job.max_new_tokens),
            synced_gpus=engine.lockstep and engine.ranks.size > 1,
            **prefix.options(len(prompts)),
        )
    tokens: list[list[int]] = outputs[:, width:].tolist()
    return tokens


def _answer(row: int, tokens: list[int], job: AnswerJob) -> Answer:
    end = next((i for i, token in enumerate(tokens) if token in job.stop_tokens), None)
    return Answer(row, tokens[:end], cut_off=end is None)
