"""Whether a model ranks a preference pair right, by the reward that it was trained with. Pure."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from orchestrator.evaluation.predictions import Prediction


def with_rankings(
    own: Sequence[Prediction], reference: Sequence[Prediction], objective: str
) -> list[Prediction]:
    """DPO's reward is a gain over the reference, so a model that is its own ties on every pair."""
    return [
        replace(one, ranked_right=_ranked_right(one, other, objective))
        for one, other in zip(own, reference, strict=True)
    ]


def _ranked_right(one: Prediction, reference: Prediction, objective: str) -> float | None:
    example = one.example
    if not (one.log_probs and reference.log_probs and example.rejected):
        return None
    if objective == "dpo":
        chosen, rejected = np.subtract(one.log_probs, reference.log_probs)
    else:
        lengths = example.labelled_tokens, example.rejected.labelled.sum()
        chosen, rejected = np.divide(one.log_probs, lengths)
    return float(1 + np.sign(chosen - rejected)) / 2
