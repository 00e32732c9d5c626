"""Measures what this rank itself does in a step.

Collectives give every rank the step time of the slowest. The time inside modules that hold no
collective differs, and shows which rank that is.
"""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from trainers.memory_use import peak_bytes


class StepTimer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._started: Any = None
        self._spans: list[tuple[Any, Any]] = []
        self.tokens = 0

    def watch(self, modules: Iterable[nn.Module], cleanup: ExitStack) -> None:
        """Call it after the engine has set its own hooks: theirs gather weights, and stay outside."""
        for module in modules:
            cleanup.enter_context(module.register_forward_pre_hook(self._start))
            cleanup.enter_context(module.register_forward_hook(self._stop, prepend=True))

    def take(self) -> dict[str, float]:
        """Since the last call. Reading a step's loss has waited for the device, so this need not."""
        spans, self._spans = self._spans, []
        tokens, self.tokens = self.tokens, 0
        if self._device.type == "cuda":
            seconds = sum(start.elapsed_time(end) for start, end in spans if end.query()) / 1000
        else:
            seconds = sum(end - start for start, end in spans)
        memory = {"rank_peak_memory_bytes": peak_bytes(self._device)}
        return memory | ({"rank_compute_seconds": seconds, "rank_tokens": tokens} if spans else {})

    def _start(self, module: nn.Module, *_: Any) -> None:
        if module.training:
            self._started = self._now()

    def _stop(self, module: nn.Module, *_: Any) -> None:
        if module.training:
            self._spans.append((self._started, self._now()))

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
