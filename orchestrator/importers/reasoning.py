"""Looks for reasoning in a job's rows, which a prompt that turns thinking off cannot train."""

import re
from contextlib import suppress
from itertools import islice

from orchestrator import events
from orchestrator.config.data_section import Source
from orchestrator.data.layout import Layout
from orchestrator.data.readers.formats import read_records
from orchestrator.data.readers.sources import source_paths
from orchestrator.data.schemas.conversations import conversation_of
from orchestrator.data.schemas.pairs import holds_pair, pair_of
from orchestrator.errors import InputError
from orchestrator.importers.job import Job
from orchestrator.templates.conversation import BadRow, Message
from orchestrator.templates.reasoning import REASONING, THINK, reasoning_in, split_thought

THINKING = "model.template_args.enable_thinking"
MOST_ROWS = 100_000
MAY_REASON = re.compile("think|reasoning", re.IGNORECASE)


def has_reasoning(job: Job) -> bool:
    """Only files on this machine are looked at. Training refuses reasoning that this misses."""
    entries = [*(job.get("data.train") or ()), *(job.get("data.validation") or ())]
    for entry in entries:
        given = entry if isinstance(entry, dict) else {"path": entry}
        with suppress(InputError, OSError, ValueError):
            source = Source.model_validate({"columns": job.get("data.columns"), **given})
            if source.path and _found_in(source):
                return True
    return False


def _found_in(source: Source) -> bool:
    with events.muted():
        paths, layout = source_paths(source, "train"), Layout.of(source)
    records = (record for path in paths for record in read_records(path, layout))
    for record in islice(records, min(source.rows or MOST_ROWS, MOST_ROWS)):
        if not MAY_REASON.search(str(record.content)):
            continue
        with suppress(BadRow):
            row = record.value()
            sides = (
                pair_of(row, layout)[:2]
                if holds_pair(row, layout)
                else [conversation_of(row, for_test=False, layout=layout)]
            )
            turns = (turn for side in sides for turn in side.messages)
            if any(_reasons(turn) for turn in turns if turn["role"] == "assistant"):
                return True
    return False


def _reasons(answer: Message) -> bool:
    block = split_thought(answer["content"])[0].lstrip()
    inline = reasoning_in(block) if block.startswith(THINK) else ""
    return bool(answer.get(REASONING, inline).strip())
