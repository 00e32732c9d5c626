"""`sweep.rank_by`: the best trials answer the validation prompts, so that the test stays blind."""

from dataclasses import replace
from functools import partial

from orchestrator import events
from orchestrator.data.preparation import prepare_training
from orchestrator.errors import InputError
from orchestrator.evaluation.eval_sets import EvalSet, task_set, without_references
from orchestrator.evaluation.evaluator import scoring_context
from orchestrator.evaluation.judge import Judgement
from orchestrator.evaluation.memory import MemoryPlanner
from orchestrator.evaluation.metrics import TEST, label_of, metric
from orchestrator.evaluation.predictions import Prediction, ScoringContext
from orchestrator.evaluation.predictor import Predictor
from orchestrator.evaluation.scoring import means_of, score_row
from orchestrator.runs.names import JUDGE_FILE
from orchestrator.runs.parts import TrainingAnswers
from orchestrator.runs.sweep import Trial
from orchestrator.training.inputs import Inputs
from orchestrator.training.retries import Retries
from orchestrator.tuning.groups import WorkerGroups
from orchestrator.tuning.sweep_state import SweepState, ranked
from orchestrator.tuning.trials import Trials
from trainers.batching.order import validation_order

MOST_PROMPTS = 200


def check_ranking(name: str | None, inputs: Inputs) -> None:
    """Before any trial: the references themselves must get a score by that name."""
    if name is None:
        return
    asked, context = _validation_prompts(inputs)
    own = (Prediction(example, example.reference or "", False) for example in asked.examples)
    known = [n for n in means_of([score_row(one, context, TEST) for one in own]) if _ranks(n)]
    known += ["judge"] * (inputs.config.blind_test.judge is not None)
    if name not in known:
        raise InputError(
            f"sweep.rank_by: the validation rows give no score named {name}. They give "
            f"{', '.join(known) or 'none'}. `judge` needs blind_test.judge, and `scorer.NAME` "
            "blind_test.scorer."
        )


def _ranks(name: str) -> bool:
    return metric(name).priority is not None or name.endswith("macro_f1")


def rank_finalists(state: SweepState, trials: Trials, groups: WorkerGroups) -> None:
    settings = state.space.settings
    ended = [t for t in ranked(state.trials) if t.trained_to_end and t.can_win and t.best_step]
    if (name := settings.rank_by) is None or not ended:
        return
    if len(finalists := ended[: settings.finalists]) == 1:
        events.say("sweep.rank_by had one finalist. With sweep.prune=false, every trial is one.")
        return
    answers = partial(_answers, state, trials, groups)
    judge = state.config.blind_test.judge if name == "judge" else None
    base = answers(finalists[0], tuned=False) if judge else []
    scores = {}
    for trial in finalists:
        own = answers(trial, tuned=True)
        if judge:
            _, own, _ = Judgement(judge, state.folder.path / JUDGE_FILE).compare(base, own)
        scores[trial.number] = means_of([score_row(a, a.context, TEST) for a in own]).get(name)
    if None in scores.values():
        raise InputError(f"sweep.rank_by: a finalist got no score by {name}.")
    for trial in finalists:
        trial.score = scores[trial.number]
    each = ", ".join(f"trial {n} {score:{metric(name).format}}" for n, score in scores.items())
    events.say(f"The finalists, by {label_of(name)} on validation prompts: {each}.")


def _answers(
    state: SweepState, trials: Trials, groups: WorkerGroups, trial: Trial, *, tuned: bool
) -> list[Prediction]:
    inputs = trials.inputs(trial.number, trial.params)
    asked, context = _validation_prompts(inputs)
    weights = state.folder_of(trial).result(full=inputs.config.lora is None) if tuned else None

    def answer() -> list[Prediction]:
        with groups.borrow(inputs) as pool:
            planner = MemoryPlanner(inputs.config, inputs.model)
            return Predictor(planner, pool, state.folder.staging).predict(asked, weights)

    found = Retries(inputs.config.parallel.retries).run(answer, lambda *_: None)
    return [replace(one, context=context) for one in found]


def _validation_prompts(inputs: Inputs) -> tuple[EvalSet, ScoringContext]:
    config, model, training = inputs.config, inputs.model, TrainingAnswers.of(inputs.data.train)
    with events.muted():
        _, validation = prepare_training(config, model)
    asked = task_set(config, model, validation, training.longest, seen=None)
    chosen = sorted(validation_order(len(asked.examples))[:MOST_PROMPTS])
    asked = replace(asked, examples=[without_references(asked.examples[n]) for n in chosen])
    return asked, scoring_context(config, model, asked, training)
