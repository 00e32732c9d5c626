"""A preference objective that the product lacks, as one file, and the same loss by plain autograd."""

import sys

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

from tests.support import plain
from tests.support.engines import curves_of
from trainers.batching.order import rows_of_step
from trainers.batching.tokens import TokenFile
from trainers.objectives.base import Objective


class Pairs(Objective):
    """A row's first sequence should be likelier than its second."""

    metrics = ("loss", "margin")

    def __init__(self, beta):
        self.beta = beta

    def sums(self, predictions):
        chosen, rejected = torch.stack(predictions.by_row()).T
        margins = self.beta * (chosen - rejected)
        return {"loss": -F.logsigmoid(margins).sum(), "margin": margins.sum()}

    def denominator(self, file, rows):
        return len(rows)


OBJECTIVE = Pairs


def curves_with_pairs(job, *others):
    """For `gloo.run_on`. The worker finds this module as if it stood among the product's."""
    sys.modules["trainers.objectives.pairs"] = sys.modules[__name__]
    return curves_of(job, *others)


def plain_curves(job):
    """One sequence at a time, with all its logits, in stock transformers and PEFT."""
    model, lora = plain.load_base(job.model.folder), job.lora
    if lora is not None:
        torch.manual_seed(job.seed)
        options = {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": list(lora.modules)}
        model = get_peft_model(model, LoraConfig(**options))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    adam = torch.optim.AdamW(trained, job.optimizer.lr, eps=job.optimizer.eps, weight_decay=0)
    train, held = TokenFile(job.train_tokens), TokenFile(job.validation_tokens)
    curves = {name: [] for name in ("loss", "margin", "grad_norm", "val_loss", "val_margin")}

    def log_prob(sequence):
        ids = torch.tensor(sequence.input_ids, dtype=torch.long)
        losses = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        return -losses[sequence.labelled[1:]].sum()

    def measure(file, rows, prefix):
        pairs = [[log_prob(file.sequence(i)) for i in file.sequences_of(row)] for row in rows]
        margins = job.objective.options["beta"] * torch.stack([a - b for a, b in pairs])
        loss = -F.logsigmoid(margins).mean()
        curves[f"{prefix}loss"].append(loss.item())
        curves[f"{prefix}margin"].append(margins.mean().item())
        return loss

    for step in range(job.steps + 1):
        if step:
            measure(
                train, rows_of_step(step, train.rows, job.global_batch, job.seed), ""
            ).backward()
            curves["grad_norm"].append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
            adam.step()
            adam.zero_grad()
        if step % job.eval_every == 0:
            measure(held, range(held.rows), "val_")
    return curves
