"""`raysft predict`, and how its tokens are drawn."""

from pathlib import Path

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from orchestrator.workflows.predict import predict_run
from tests.support.gloo import GlooPool
from tests.support.tiny import read_jsonl
from trainers.events import Answered
from trainers.generation.sampling import next_tokens
from trainers.job import Sampling


class StoppedAfterABatch(GlooPool):
    def run(self, job, report):
        super().run(job, (events := []).append)
        report(next(event for event in events if isinstance(event, Answered)))
        raise KeyboardInterrupt


class Counting(GlooPool):
    answered = 0

    def run(self, job, report):
        super().run(job, (events := []).append)
        for event in events:
            Counting.answered += len(getattr(event, "answers", ()))
            report(event)


def test_answers_are_the_blind_tests_or_seeded_and_survive_a_stop(
    make_config, copy_of_run, data_files
):
    run = copy_of_run(
        make_config(
            f"data.test={data_files['test']}", "blind_test.max_new_tokens=6", "train.lr=2e-2"
        )
    )

    def answers(sampling, *keys, new_pool=GlooPool, **options):
        options |= {"sampling": sampling, "max_new_tokens": 6, "new_pool": new_pool}
        file = Path(predict_run(run.folder, data_files["test"], keys, **options))
        found = [line["answer"] for line in read_jsonl(file)]
        file.unlink()
        return found

    assert answers(Sampling()) == [line["adapter"] for line in run.predictions]
    assert answers(Sampling(), base=True) == [line["base"] for line in run.predictions]
    drawn = answers(hot := Sampling(1.0, 0.9, seed=1))
    assert answers(Sampling(1.0, 0.9, seed=2)) != drawn
    with pytest.raises(KeyboardInterrupt):
        answers(hot, "blind_test.batch=2", new_pool=StoppedAfterABatch)
    with next(run.folder.glob("predictions/*.unfinished")).open("a") as file:
        file.write('{"row": 4, "answ')
    assert answers(hot, "blind_test.workers=2", new_pool=Counting) == drawn
    assert Counting.answered == 3


def test_tokens_are_drawn_as_often_as_transformers_would_draw_them():
    logits, draws = torch.tensor([[2.0, -1, 1.5, 0.3, 1, 0, 0.6]]), 4000
    tokens = next_tokens(
        logits.expand(draws, -1), Sampling(0.7, 0.9, 5), [(n, 0) for n in range(draws)]
    )
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(5), TopPLogitsWarper(0.9)):
        logits = warper(None, logits)
    shares, expected = tokens.bincount(minlength=7) / draws, logits.softmax(1)[0]
    assert torch.equal(shares == 0, expected == 0)
    assert (shares - expected).abs().max() < 0.025
