"""Answers a job's prompts. Each copy of the model, on one rank or several, takes batches of its own."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from trainers.batching.tokens import TokenFile
from trainers.engines.base import Engine
from trainers.engines.pipeline import PipelineEngine
from trainers.events import Answer, Answered, Outcome, Report
from trainers.generation.decoding import Decoder
from trainers.generation.decoding_rules import rescales_positions, takes_padding
from trainers.generation.prompt_prefix import PromptPrefix
from trainers.generation.stored_adapter import StoredAdapter
from trainers.job import AnswerJob
from trainers.memory_use import peak_bytes


def answer_prompts(job: AnswerJob, engine: Engine, report: Report, cleanup: ExitStack) -> Outcome:
    ranks, ranks_per_copy = engine.ranks, len(job.engine.stages) or 1
    copies, (copy, stage) = ranks.size // ranks_per_copy, divmod(ranks.rank, ranks_per_copy)
    file = TokenFile(job.prompts)
    prompts = [file.sequence(file.sequences_of(row)[0]).prompt() for row in range(file.rows)]
    decoder = Decoder(
        engine.model, engine.dtype, ranks.device, job.prefill_tokens, sampling=job.sampling
    )
    if isinstance(engine, PipelineEngine) and engine.link:
        decoder = replace(decoder, from_head=engine.link.from_last)
    batches = list(batches_of(list(map(len, prompts)), job, copies, decoder.text_config))
    if copy < min(copies, len(batches)):
        if job.adapter is not None:
            adapter = StoredAdapter(job.adapter).attach(engine.model, lambda _: ranks.device)
            cleanup.callback(adapter.remove)
        prefix = PromptPrefix(prompts, job.max_new_tokens, decoder)

    for first in range(0, len(batches), copies):
        answers = []
        for rows in batches[first : first + copies][copy : copy + 1]:
            outputs = decoder.decode(
                [prompts[row] for row in rows],
                job.stop_tokens,
                job.max_new_tokens,
                prefix=prefix.cache_for(len(rows)),
                keys=[file.origin(row)[1] for row in rows],
            )
            for row, tokens in zip(rows, outputs, strict=True):
                references = (file.sequence(n) for n in file.sequences_of(row) if file.lengths[n])
                losses = tuple(decoder.loss(one, prefix.cache_for(1)) for one in references)
                ended = tokens[-1] in job.stop_tokens
                answers.append(Answer(row, tokens[:-1] if ended else tokens, not ended, losses))
        shares = ranks.gather(answers if stage == 0 else [])
        report(Answered([answer for share in shares for answer in share]))
    return Outcome("completed", peak_memory_bytes=max(ranks.gather(peak_bytes(ranks.device))))


def batches_of(
    lengths: Sequence[int], job: AnswerJob, copies: int, text: Any
) -> Iterator[list[int]]:
    """Rows of like length, the longest first, so that a lack of memory shows at once."""
    share = -(-len(lengths) // copies)
    rows: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if rows:
            longest, shortest = lengths[rows[0]], lengths[rows[-1]]
            room = max([job.batch, *(n for most, n in job.larger_batches if longest <= most)])
            alone = rescales_positions(text, longest + job.max_new_tokens)
            # Without padding, each token of a gap takes a step, and another batch would take fewer.
            apart = not takes_padding(text) and shortest - lengths[row] > job.max_new_tokens
            if len(rows) == min(room, share) or alone or apart:
                yield rows
                rows = []
        rows.append(row)
    yield rows
