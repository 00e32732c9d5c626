"""What training did to each weight, under the loaded model's names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer, ParamWrapper
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainers.events import WorkerError
from trainers.job import LoraSpec
from trainers.modeling.adapter import NAME, Adapter, read_spec
from trainers.modeling.dora import MAGNITUDE
from trainers.modeling.stored_names import StoredNames
from trainers.modeling.token_rows import HOLDER, ROWS
from trainers.storage.stored_tensors import StoredTensors

PREFIX = "base_model.model."


@dataclass(frozen=True)
class Change:
    shape: torch.Size
    replaces: bool
    """Otherwise it is added."""
    read: Callable[[int | None], torch.Tensor]
    """The whole of it, or one expert's slice."""


def whole_weights(trained: StoredTensors, names: Mapping[str, str]) -> dict[str, Change]:
    """`names` maps the stored names to the model's."""
    return {
        key: Change(trained.shapes[name], True, partial(trained.read, name))
        for name, key in names.items()
    }


def weight_reader(skeleton: PreTrainedModel, base: StoredTensors) -> Callable[[str], torch.Tensor]:
    """Reads a weight as it is loaded, which may be a part of a stored tensor."""
    names = StoredNames(skeleton)
    destinations = {name: names.destination(name) for name in base.shapes}
    same = {d.key: name for name, d in destinations.items() if not d.converted}
    rearranged = {
        key: group for group, made in names.rearranged(destinations, base.shapes) for key in made
    }

    def read(key: str) -> torch.Tensor:
        if key in same:
            return base.read(same[key])
        return names.convert({name: base.read(name) for name in rearranged[key]})[key]

    return read


def adapter_changes(
    skeleton: PreTrainedModel,
    folder: Path,
    trained: StoredTensors,
    base: Callable[[str], torch.Tensor],
) -> dict[str, Change]:
    """PEFT itself says which weight each pair of factors belongs to. `base` reads one as training saw it."""
    shapes = {key: weight.shape for key, weight in skeleton.state_dict().items()}
    adapter = on_skeleton(skeleton, spec := read_spec(folder))
    try:
        check_fit(adapter, trained.shapes, folder)
        changes, unused = {}, set(trained.shapes)
        for name, layer in skeleton.named_modules():
            if isinstance(layer, LoraLayer):
                own = [f"{PREFIX}{name}.lora_{letter}.weight" for letter in "AB"]
                key = adapted_weight(name, layer)
                changes[key] = _product(layer, shapes[key], *map(trained.read, own))
                if spec.dora:
                    own.append(f"{PREFIX}{name}.{MAGNITUDE}")
                    weight, lengths = partial(base, key), trained.read(own[-1])
                    changes[key] = _stretched(layer, changes[key], weight, lengths)
                unused -= set(own)
            elif (rows := f"{PREFIX}{name}.{HOLDER}.{ROWS}") in unused:
                key = f"{name}.weight"
                read = partial(_with_rows, partial(base, key), spec.tokens, trained.read(rows))
                changes[key] = Change(shapes[key], True, read)
                unused.remove(rows)
    finally:
        adapter.remove()
    return changes | whole_weights(trained, {name: name.removeprefix(PREFIX) for name in unused})


def on_skeleton(skeleton: PreTrainedModel, spec: LoraSpec) -> Adapter:
    with torch.device("meta"):
        return Adapter(skeleton, spec, 0, torch.device("meta"), torch.Tensor.detach, blank=True)


def check_fit(adapter: Adapter, shapes: Mapping[str, torch.Size], folder: Path) -> None:
    expected = {name: t.shape for name, t in (adapter.parameters | adapter.buffers).items()}
    if odd := sorted(n for n in {*expected, *shapes} if expected.get(n) != shapes.get(n)):
        raise WorkerError(
            f"{folder} does not fit its base: {len(odd)} of its tensors are missing, unknown or "
            f"of another shape, such as {odd[0]}. Move it away, and the trained one is made "
            "again from the best checkpoint."
        )


def adapted_weight(name: str, layer: LoraLayer) -> str:
    leaf = layer.parameter_name if isinstance(layer, ParamWrapper) else "weight"
    return f"{name.replace('.base_layer', '')}.{leaf}"


def _product(layer: LoraLayer, shape: torch.Size, a: torch.Tensor, b: torch.Tensor) -> Change:
    experts = shape[0] if len(shape) == 3 else 1
    down, up = a.float().unflatten(0, (experts, -1)), b.float().unflatten(1, (-1, experts))
    base = layer.get_base_layer()
    inputs_first = isinstance(base, Conv1D) or getattr(base, "is_transposed", False)
    scale = layer.scaling[NAME]

    def read(expert: int | None) -> torch.Tensor:
        if expert is None and len(shape) == 3:
            return torch.stack([read(index) for index in range(experts)])
        product = up[..., expert or 0] @ down[expert or 0] * scale
        return product.T if inputs_first else product

    return Change(shape, False, read)


def _stretched(
    layer: LoraLayer, update: Change, base: Callable[[], torch.Tensor], lengths: torch.Tensor
) -> Change:
    """DoRA's change: the updated weight, with each output's length set."""
    inputs = 0 if isinstance(layer.get_base_layer(), Conv1D) else 1

    def read(_expert: int | None) -> torch.Tensor:
        turned = (weight := base().float()) + update.read(None)
        return F.normalize(turned, dim=inputs) * lengths.float().unsqueeze(inputs) - weight

    return Change(update.shape, False, read)


def _with_rows(
    base: Callable[[], torch.Tensor], tokens: tuple[int, ...], rows: torch.Tensor, _expert: object
) -> torch.Tensor:
    return base().float().index_copy(0, torch.tensor(tokens), rows.float())
