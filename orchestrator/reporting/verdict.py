"""The answers that a run's page opens with. Pure."""

import re
import statistics
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from orchestrator.evaluation.metrics import PAIR_METRIC, label_of, main_metric
from orchestrator.evaluation.scoring import direction, harm, made_worse
from orchestrator.reporting.formatting import counted, gain_with_interval, loss, score
from orchestrator.reporting.reading import Run
from orchestrator.runs.scores import Scores

Tone = Literal["good", "warn", "bad", "plain"]
# A validation loss has moved when it changes by this share, and has risen only beyond the floor.
NOTABLE_SHARE, RISE_FLOOR = 0.02, 0.005
MOST_NAMED = 3
GAIN_QUESTION = "Is the gain outside the noise?"
# Shares of the answers that were cut off, and a ratio of lengths, that the verdict names.
OFTEN, NEARLY_ALWAYS, NOTABLE_RATIO = 0.1, 0.9, 1.5


@dataclass(frozen=True)
class Finding:
    question: str
    tone: Tone
    answer: str
    reason: str


def findings(run: Run) -> list[Finding]:
    found = [_learned(run), _overfitted(run), blind_finding(run)]
    if (scores := run.latest_test) and scores.start:
        found.append(finding_on_start(scores.start))
    if scores and (regression := scores.regression) and regression.rows:
        found.append(_regressed(regression))
    return found


def is_blind(scores: Scores | None) -> bool:
    return bool(scores and scores.rows and not scores.leaked_rows)


def _learned(run: Run) -> Finding:
    question = "Did it learn?"
    steps, losses = run.curve("val_loss")
    if len(losses) < 2:
        return Finding(question, "plain", "Too early to say", "No trained step was validated.")
    first, best = losses[0], min(losses)
    if best >= first:
        reason = f"No step beat the starting validation loss, {loss(first)}. Check train.lr."
        return Finding(question, "bad", "No", reason)
    at = steps[losses.index(best)]
    reason = f"Validation loss fell from {loss(first)} to {loss(best)}, at step {at:,}."
    if best > first * (1 - NOTABLE_SHARE):
        return Finding(question, "warn", "Barely", f"{reason} Try more steps or a higher train.lr.")
    return Finding(question, "good", "Yes", reason)


def _overfitted(run: Run) -> Finding:
    question = "Did it overfit?"
    steps, losses = run.curve("val_loss")
    if len(losses) < 2:
        return Finding(question, "plain", "Too early to say", "That takes two validations.")
    best, last = min(losses), losses[-1]
    index = losses.index(best)
    at = steps[index]
    if last - best <= max(best * NOTABLE_SHARE, RISE_FLOOR):
        # Over the last fifth of the run, so that the answer is the same for any train.eval_every.
        earlier = losses[bisect_right(steps, 0.8 * steps[-1]) - 1]
        if at < steps[-1]:
            reason = f"Validation loss ended at {loss(last)}, close to its best."
        elif earlier - last > max(last * NOTABLE_SHARE, RISE_FLOOR):
            reason = "Validation loss was still falling at the end, so more steps may help."
        else:
            reason = "Validation loss was lowest at the end, and its last gains were small."
        return Finding(question, "good", "No", reason)
    rise = f"After step {at:,} validation loss rose from {loss(best)} to {loss(last)}"
    kept = f"Step {at:,} is the result."
    # Before step 0 there is no training loss; the first step's is the untrained model's.
    before = _train_loss(run, steps[index - 1], at) if index else _train_loss(run, 0, 1)
    if _train_loss(run, steps[-2], steps[-1]) < before:
        return Finding(question, "warn", "Yes", f"{rise} while training loss fell. {kept}")
    reason = f"{rise}, and training loss did not fall: train.lr may be too high. {kept}"
    return Finding(question, "warn", "No, but it got worse", reason)


def _train_loss(run: Run, after: int, until: int) -> float:
    """Over the later half of those steps."""
    values = [
        value
        for step, value in zip(*run.curve("loss"), strict=True)
        if (after + until) / 2 < step <= until
    ]
    return statistics.fmean(values) if values else float("nan")


def blind_finding(run: Run) -> Finding:
    if (scores := run.latest_test) is None:
        if run.record.data.test:
            reason = "The run has a test set, but has not finished the test."
        else:
            reason = "A lower loss is not proof. Give data.test, or use raysft eval."
        return Finding(GAIN_QUESTION, "warn", "No blind test", reason)
    return finding_of(scores, later=scores is not run.record.blind_test)


def finding_on_start(scores: Scores) -> Finding:
    found = finding_of(scores)
    answer, reason = (
        re.sub(r"\b([Tt]he) base\b", r"\1 starting adapter", text)
        for text in (found.answer, found.reason)
    )
    return Finding(
        "Is it better than the adapter that it started from?", found.tone, answer, reason
    )


def finding_of(scores: Scores, *, later: bool = False) -> Finding:
    finding = partial(Finding, GAIN_QUESTION)
    if not is_blind(scores):
        return finding("warn", "No verdict", _why_not_blind(scores))
    if (metric := main_metric(scores)) is None:
        reason = (
            "No measure applies: the test rows hold no answers or gold. Read the answers, or give "
            "blind_test.judge or blind_test.scorer."
        )
        return finding("warn", "It cannot tell", reason)
    gain = scores.gain[metric]
    # The first release did not look for the test's prompts among the validation rows.
    rows = counted(scores.rows, "test row" if scores.seen_rows is None else "unseen row")
    reason = f"{_movement(scores, metric)} on {rows}: {gain_with_interval(gain, metric)}."
    reason = " ".join(
        [reason, *["From the latest raysft eval."] * later, *_remarks(scores, metric)]
    )
    tone, control = direction(gain, metric), scores.over_other_references
    if metric != PAIR_METRIC and _limit_decides(scores, metric):
        reason += " Too many answers were cut off unfinished. Raise blind_test.max_new_tokens."
        return finding("warn", "No verdict", reason)
    if tone == "plain":
        answer = "No, it is within the noise" if gain.gain > 0 else "There is no gain"
        return finding("warn", answer, reason)
    if tone == "good" and metric == "chrf" and control and control.low <= 0:
        reason += " But the answers fit other prompts' references as well as their own."
        return finding("warn", "Only in style", reason)
    return finding(tone, "Yes" if tone == "good" else "It is worse than the base", reason)


def _remarks(scores: Scores, metric: str) -> Iterator[str]:
    if seen := scores.seen_rows:
        yield f"Left out: {counted(seen, 'row')} whose prompt training had seen."
    if unscored := scores.unscored_fields:
        yield f"Not scored: {', '.join(unscored[:MOST_NAMED])}."
    if scores.judge and (unjudged := scores.judge.in_words()):
        yield unjudged
    if worse := [name for name in made_worse(scores.gain) if name != metric]:
        yield f"Worse: {', '.join(worse[:MOST_NAMED])}."
    if (cut := scores.base.get("cut_off", 0)) >= OFTEN:
        did = "hardly ever stops: it was" if cut >= NEARLY_ALWAYS else "was"
        own = scores.adapter.get("cut_off", 0)
        too = f", and the adapter in {own:.0%}" * (own >= OFTEN)
        yield f"The base {did} cut off at the token limit in {cut:.0%} of its answers{too}."
    before, after = (side.get("length", 0) for side in (scores.base, scores.adapter))
    if max(before, after) > NOTABLE_RATIO * max(1, min(before, after)):
        yield f"Answers went from {before:.0f} to {after:.0f} words."


def _why_not_blind(scores: Scores) -> str:
    if leaked := scores.leaked_rows:
        return (
            f"The scores include {counted(leaked, 'row')} of {scores.rows:,} whose prompt was "
            "trained on. raysft eval scores the others alone."
        )
    return (
        f"Every test prompt, in {counted(scores.seen_rows or 0, 'row')}, is in the training or "
        "validation rows. Give raysft eval a file of new prompts."
    )


def _limit_decides(scores: Scores, metric: str) -> bool:
    """Whether the verdict could be another, had the answers that were cut off turned out right."""
    gain, undecided = scores.gain[metric], scores.undecided
    answers = scores.turns or scores.rows
    base, adapter = undecided.base / answers, undecided.adapter / answers
    if gain.low > 0:
        return base >= gain.low
    return bool(adapter > (-gain.high if gain.high < 0 else -gain.low))


def _movement(scores: Scores, metric: str) -> str:
    before, after = (score(side[metric], metric) for side in (scores.base, scores.adapter))
    return f"{label_of(metric)} went from {before} to {after}"


def _regressed(scores: Scores) -> Finding:
    question, rows = "Did anything else get worse?", counted(scores.rows, "general prompt")
    harms = {name: harm(gain.gain, name) for name, gain in scores.gain.items()}
    sure = made_worse(scores.gain)
    worse = sorted(sure or [name for name in harms if harms[name] > 0], key=lambda n: -harms[n])
    if not worse:
        return Finding(question, "good", "No", f"No measure got worse on {rows}.")
    reason = f"On {rows}, {'; '.join(_movement(scores, name) for name in worse[:MOST_NAMED])}."
    if sure:
        return Finding(question, "bad", "Yes", reason)
    return Finding(question, "warn", "Perhaps, within the noise", reason)
