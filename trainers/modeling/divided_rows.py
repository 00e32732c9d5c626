"""Runs a model's layers on this rank's stretch of each row. See `distributed.context_parallel`.

What comes before the layers runs on whole rows, as masks and rotary embeddings depend on their length.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from trainers.distributed.context_parallel import Stretches
from trainers.modeling.module_map import is_mixer, layers_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
POSITIONS = ("position_embeddings", "position_ids")


class DividedRows:
    """Its hooks stay until `cleanup`. Packed attention makes its own exchanges; any other gets whole rows."""

    stretches: Stretches
    """Of the micro-batch whose forward and backward come next."""

    def __init__(self, model: PreTrainedModel, cleanup: ExitStack, *, packed: bool) -> None:
        self._by_token = ("input_ids", *POSITIONS * packed)
        layers = list(map(model.get_submodule, layers_of(model)))
        hooks = [layers[0].register_forward_pre_hook(self._cut_states, with_kwargs=True)]
        for layer in layers:
            hooks.append(layer.register_forward_pre_hook(self._cut_inputs, with_kwargs=True))
            for mixer in () if packed else filter(is_mixer, layer.children()):
                hooks.append(mixer.register_forward_pre_hook(self._join, with_kwargs=True))
                hooks.append(mixer.register_forward_hook(self._cut_output))
        for hook in hooks:
            cleanup.enter_context(hook)

    def _cut_states(self, _layer: nn.Module, inputs: Any, options: Any) -> Arguments:
        return _with_states(self.stretches.own, inputs, options)

    def _join(self, _mixer: nn.Module, inputs: Any, options: Any) -> Arguments:
        return _with_states(self.stretches.whole, inputs, options)

    def _cut_inputs(self, _layer: nn.Module, inputs: Any, options: Any) -> Arguments:
        given = (name for name in self._by_token if options.get(name) is not None)
        return inputs, options | {name: self._cut(options[name]) for name in given}

    def _cut(self, value: Any) -> Any:
        whole = isinstance(value, torch.Tensor)
        return self.stretches.own(value) if whole else tuple(map(self.stretches.own, value))

    def _cut_output(self, _mixer: nn.Module, _inputs: Any, output: Any) -> Any:
        return (
            (self._cut(output[0]), *output[1:]) if isinstance(output, tuple) else self._cut(output)
        )


def _with_states(change: Any, inputs: Any, options: Any) -> Arguments:
    if inputs:
        return (change(inputs[0]), *inputs[1:]), options
    return inputs, options | {"hidden_states": change(options["hidden_states"])}
