"""Loads some of a model's layers. The model's own forward still runs, past stand-ins for the rest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from trainers.job import ModelSpec
from trainers.modeling.loading import Cut, load_model, skeleton
from trainers.modeling.module_map import map_modules
from trainers.storage.model_files import folder_with_weights


class Absent(nn.Module):
    """Stands where a module is held elsewhere. Models read attributes of their layers, so it has those."""

    forward: Callable[..., Any]

    def __init__(self, shapes: nn.Module) -> None:
        super().__init__()
        vars(self)["shapes"] = shapes  # Not as a child, whose weights would be loaded.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("shapes"), name)


def load_layers(
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    own: range,
    *,
    unquantized: tuple[str, ...] = (),
    cut: Cut | None = None,
) -> tuple[PreTrainedModel, list[str]]:
    """The model, and the names of all its layers. Only the last layer's holder gets the head.

    Each holder gets the embeddings, from which models make masks, positions and other inputs.
    """
    shapes = skeleton(folder_with_weights(spec), spec.trust_remote_code)
    layers, head = map_modules(shapes).layers, shapes.get_output_embeddings()
    head_name = next(name for name, module in shapes.named_modules() if module is head)
    absent = [name for index, name in enumerate(layers) if index not in own]
    headless = layers[-1] in absent
    # A tied head costs nothing, and may be the name that the embeddings are stored under.
    untied = head.weight is not shapes.get_input_embeddings().weight
    with _leaving_out(shapes, absent + [head_name] * (headless and untied)):
        model = load_model(spec, dtype, device, unquantized=unquantized, cut=cut)
    if headless:
        model.set_submodule(head_name, stand_in := Absent(head))
        width = len(head.weight)
        stand_in.forward = lambda states: states.new_zeros(()).expand(*states.shape[:-1], width)
    return model, layers


@contextmanager
def _leaving_out(shapes: nn.Module, names: list[str]) -> Iterator[None]:
    """transformers reads only the tensors that the model it has built has a place for."""

    def place(parent: nn.Module, child: str, module: nn.Module) -> tuple[str, str, str]:
        return type(parent).__name__, child, type(module).__name__

    places = {
        place(shapes.get_submodule(parent), child, shapes.get_submodule(name))
        for name in names
        for parent, _, child in [name.rpartition(".")]
    }

    def swap(parent: nn.Module, child: str, module: nn.Module) -> nn.Module | None:
        return Absent(module) if place(parent, child, module) in places else None

    with nn.modules.module.register_module_module_registration_hook(swap):  # type: ignore[arg-type]
        yield
