"""What `raysft data` draws."""

from itertools import groupby, repeat

from rich.text import Text

from orchestrator.cli.terminal import Terminal
from orchestrator.data.audit import PERCENTILES
from orchestrator.data.preparation import PreparedData
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.wording import printable
from trainers.batching.tokens import TokenFile, TokenSequence

COLUMNS = ("rows", "kept", "truncated", "dropped", "bad", "tokens", "labelled_tokens", "longest")
FINDINGS = {
    "duplicates": ("duplicates", "repeats"),
    "conflicts": ("conflicts", "gives another answer to the prompt of"),
    "exact_leaks": ("leaks", "has the prompt of"),
    "near_leaks": ("near leaks", "nearly has the prompt of"),
}
EXAMPLES_SHOWN = 2
TRAINED_STYLE, CONTEXT_STYLE = "bold green", "dim"
LONGEST_SPAN = 1200


def show_data(data: PreparedData, template: ChatTemplate, samples: int, terminal: Terminal) -> None:
    rows = (
        [f"{split.name} (held out)" if split.held_out else split.name]
        + [f"{getattr(split.counts, column):,}" for column in COLUMNS]
        for split in data.splits
    )
    terminal.table(["split", *(c.removesuffix("_tokens") for c in COLUMNS)], rows, compact=True)
    _show_audit(data, terminal)

    file = TokenFile(data.train.tokens)
    coloured = terminal.console.color_system is not None and not terminal.console.no_color
    if samples:
        terminal.say(f"The loss counts the tokens in {'green' if coloured else '⟦brackets⟧'}.")
    for row, place in enumerate(data.train.places(range(min(samples, file.rows)))):
        sides = [", chosen", ", rejected"] if data.train.counts.paired else repeat("")
        for index, side in zip(file.sequences_of(row), sides, strict=False):
            terminal.say(f"\n{place}{side}", "bold")
            text = _masked(file.sequence(index), template, coloured)
            terminal.console.print(text, soft_wrap=True)


def _show_audit(data: PreparedData, terminal: Terminal) -> None:
    rows, examples = [], []
    for split in data.splits:
        audit = data.audits[split.name]
        lost = audit.lost_labelled_tokens
        share = f"{lost / (lost + split.counts.labelled_tokens):.1%}" if lost else "0"
        findings = {name: getattr(audit, name) for name in FINDINGS}
        lengths = (f"{length:,}" for length in audit.lengths.values())
        counts = (f"{finding.count:,}" if finding else "" for finding in findings.values())
        rows.append([split.name, *lengths, share, *counts])
        examples += [
            f"{ours} {FINDINGS[name][1]} {theirs}"
            for name, finding in findings.items()
            for ours, theirs in (finding.examples[:EXAMPLES_SHOWN] if finding else ())
        ]
    terminal.say("Tokens in a row before data.max_length, the labels that it costs, and repeats:")
    titles = (title for title, _ in FINDINGS.values())
    terminal.table(["split", *PERCENTILES, "labels lost", *titles], rows, compact=True)
    if pairs := data.audits["train"].pairs:
        terminal.say(
            f"The chosen answer is longer in {pairs.chosen_longer:,} training pairs, shorter in "
            f"{pairs.chosen_shorter:,}, and the same as the rejected one in {pairs.equal:,}."
        )
    if examples:
        terminal.say("\n".join(examples) + "\n")


def _masked(sequence: TokenSequence, template: ChatTemplate, coloured: bool) -> Text:
    text = Text()
    pairs = zip(sequence.input_ids.tolist(), sequence.labelled.tolist(), strict=True)
    for labelled, run in groupby(pairs, key=lambda pair: pair[1]):
        span = printable(template.decode([token for token, _ in run]))
        if len(span) > LONGEST_SPAN:
            half = LONGEST_SPAN // 2
            span = f"{span[:half]} [... {len(span) - LONGEST_SPAN:,} characters ...] {span[-half:]}"
        if labelled and not coloured:
            span = f"⟦{span}⟧"
        text.append(span, TRAINED_STYLE if labelled else CONTEXT_STYLE)
    return text
