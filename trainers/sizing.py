"""Chooses the micro-batch and recompute from the memory that is free, and measures what was used."""

import resource
import sys

import psutil
import torch
from transformers import PreTrainedConfig

from trainers.order import MicroBatchLimit
from trainers.ranks import Ranks

# More tokens than this at once make a step no faster.
ENOUGH_TOKENS = {"cpu": 1024, "cuda": 8192}
USABLE_SHARE = 0.6


def activation_bytes(config: PreTrainedConfig, itemsize: int, *, recompute: bool) -> int:
    """What backward needs for one token: per layer, copies of the hidden state and of the MLP's."""
    text = config.get_text_config()
    hidden, layers = text.hidden_size, text.num_hidden_layers
    routed = getattr(text, "num_experts_per_tok", None) or 1
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    layer = 20 * hidden + routed * (3 * hidden + 5 * (inner or 4 * hidden))
    return int(itemsize * (layers * hidden + 2 * layer if recompute else layers * layer))


def choose_micro_batch(
    config: PreTrainedConfig,
    dtype: torch.dtype,
    ranks: Ranks,
    *,
    longest: int,
    reserved_bytes: int,
    micro_batch: int | None,
    recompute: bool | None,
) -> tuple[MicroBatchLimit, bool]:
    """Fills in whichever of `micro_batch` and `recompute` is None, the same on every rank."""
    room = USABLE_SHARE * (min(ranks.gather(free_bytes(ranks))) - reserved_bytes)
    if recompute is None:
        plain = activation_bytes(config, dtype.itemsize, recompute=False)
        recompute = longest * (micro_batch or 1) * plain > room
    if micro_batch is not None:
        return MicroBatchLimit(sequences=micro_batch), recompute
    fitting = int(room / activation_bytes(config, dtype.itemsize, recompute=recompute))
    return MicroBatchLimit(
        tokens=max(longest, min(fitting, ENOUGH_TOKENS[ranks.device.type]))
    ), recompute


def free_bytes(ranks: Ranks) -> int:
    if ranks.device.type == "cpu":
        return psutil.virtual_memory().available // ranks.local_size
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + cached


def capacity_bytes(device: torch.device) -> int:
    return psutil.virtual_memory().total if device.type == "cpu" else torch.cuda.mem_get_info()[1]


def peak_bytes(device: torch.device) -> int:
    """On a GPU, tensors since the job began; on CPU, the process's resident set since it began."""
    if device.type != "cpu":
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
