"""Finds the fastest step that gives the same losses as the model's plain forward."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from trainers.batching.batches import Batch
from trainers.batching.tokens import TokenSequence
from trainers.distributed.ranks import Ranks
from trainers.events import WorkerError
from trainers.modeling.attention import WINDOWS_SEEN
from trainers.modeling.delta_net import delta_nets
from trainers.modeling.forward import StepMode, live_head, scoring

PROBE_LENGTHS, PROBE_SHARED = (11, 29, 24), 12
# Mean difference in a token's loss. Half precision differs this much between kernels alone.
FLOAT32_TOLERANCE, HALF_TOLERANCE = 1e-4, 0.15
UNSHARED = "Shared prefixes are computed for each row, which is slower: sharing changes this model's losses."
WHOLE_ATTENTION = " So each rank attends over whole rows, and parallel.cp divides only the rest."


@torch.no_grad()
def choose_mode(
    model: PreTrainedModel, dtype: torch.dtype, ranks: Ranks, sample: np.ndarray, longest: int
) -> tuple[StepMode, str | None]:
    """The mode, and what it gives up and why if it is not the fastest."""
    model.eval()
    rows = [np.resize(np.roll(sample, -length), length) for length in PROBE_LENGTHS]
    rows[2][:PROBE_SHARED] = rows[1][:PROBE_SHARED]
    rows[0][0] = 0 if rows[1][0] else 1  # The poisoned row shares nothing, and is packed first.
    sequences = [TokenSequence(row, np.arange(len(row)) > 0) for row in rows]
    expected = torch.cat([_plain_losses(model, s, ranks.device) for s in sequences[1:]])

    def agrees(mode: StepMode) -> bool:
        options = {"packed": mode.packed, "shared": mode.shared_prefixes}
        batch = Batch(sequences, ranks.device, **options, cp=ranks.cp)
        poison = _poisoned(model, PROBE_LENGTHS[0]) if mode.packed else nullcontext()
        with scoring(model, mode, dtype, cp=ranks.cp), poison:
            losses = -model(batch).log_probs[-len(expected) :]
        return all(ranks.gather(bool((losses - expected).abs().mean() <= tolerance_of(dtype))))

    if live_head(model) is not None:
        # Sparse attention's indexer picks keys by the mask, and fails on a packed row, which has none.
        indexed = hasattr(model.config.get_text_config(), "index_topk")
        recurrent = bool(delta_nets(model))
        packable = (model.is_backend_compatible() or recurrent) and not indexed
        packed = [StepMode(True, True, True)] * (not recurrent) + [StepMode(True, True)]
        if fast := next(filter(agrees, packed * packable), None):
            if _windows_honoured(model, longest):
                return fast, None if fast.shared_prefixes or recurrent else UNSHARED
            cause = "this model limits attention to a window that packing cannot see"
        else:
            cause = "packed rows don't give this model's plain losses"
        if agrees(padded := StepMode(False, True)):
            slower = f"Rows are padded in groups of like length, which is slower: {cause}."
            return padded, slower + WHOLE_ATTENTION * (ranks.cp.size > 1)
    if ranks.cp.size > 1:
        raise WorkerError("parallel.cp: divided rows don't give this model's losses. Set it to 1.")
    return StepMode(False, False), (
        "Rows are padded and all logits are computed, which is slower and takes more memory: "
        "this model's logits are not those of its head alone."
    )


def tolerance_of(dtype: torch.dtype) -> float:
    return FLOAT32_TOLERANCE if dtype == torch.float32 else HALF_TOLERANCE


def _plain_losses(
    model: PreTrainedModel, sequence: TokenSequence, device: torch.device
) -> torch.Tensor:
    input_ids = torch.tensor(sequence.input_ids, dtype=torch.long, device=device)
    logits = model(input_ids=input_ids[None], use_cache=False).logits[0]
    return F.cross_entropy(logits[:-1].float(), input_ids[1:], reduction="none")


@contextmanager
def _poisoned(model: PreTrainedModel, length: int) -> Iterator[None]:
    """Makes the first sequence NaN, so that a leak shows at any precision, however faint."""

    def poison(_module: object, _inputs: object, embedded: torch.Tensor) -> torch.Tensor:
        embedded = embedded.clone()
        embedded[:, :length] = torch.nan
        return embedded

    with model.get_input_embeddings().register_forward_hook(poison):
        yield


def _windows_honoured(model: PreTrainedModel, longest: int) -> bool:
    """The probe's rows are shorter than any real window, so windows are checked apart."""
    config = model.config.get_text_config()
    if (getattr(config, "attention_chunk_size", None) or longest) < longest:
        return False
    window = getattr(config, "sliding_window", None) or longest
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if window >= longest or "sliding_attention" not in layer_types:
        return True
    return any(vars(module).get(WINDOWS_SEEN) for module in model.modules())
