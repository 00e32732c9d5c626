"""The weights that a QLoRA run computed with: the base's, through NF4 and back."""

from functools import partial

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainers.merging.changes import Change
from trainers.merging.stored import StoredTensors
from trainers.modeling.quantization import nf4_modules, through_nf4
from trainers.modeling.stored_names import StoredNames


def nf4_changes(
    skeleton: PreTrainedModel, base: StoredTensors, config: BitsAndBytesConfig, device: torch.device
) -> dict[str, Change]:
    """Blocks are cut from a weight as it is loaded, which may be a part of a stored tensor."""
    names = StoredNames(skeleton)
    destinations = {name: names.destination(name) for name in base.shapes}
    same = {d.key: name for name, d in destinations.items() if not d.converted}
    rearranged = {
        key: group for group, made in names.rearranged(destinations, base.shapes) for key in made
    }

    def read(key: str, inputs_first: bool, _expert: int | None) -> torch.Tensor:
        if key in same:
            weight = base.read(same[key])
        else:
            weight = names.convert({name: base.read(name) for name in rearranged[key]})[key]
        values = through_nf4(weight.T if inputs_first else weight, config, device)
        return values.T if inputs_first else values

    changes = {}
    for name in nf4_modules(skeleton, config):
        module, key = skeleton.get_submodule(name), f"{name}.weight"
        shape = skeleton.get_parameter(key).shape
        changes[key] = Change(shape, True, partial(read, key, isinstance(module, Conv1D)))
    return changes
