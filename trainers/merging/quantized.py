"""The weights that a QLoRA run computed with: the base's, through NF4 and back."""

from functools import partial

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainers.kernels.packing import Nf4
from trainers.merging.changes import Change, weight_reader
from trainers.modeling.expert_files import ExpertFiles
from trainers.modeling.quantization import nf4_modules, through_nf4
from trainers.modeling.quantized_experts import packable_experts
from trainers.storage.stored_tensors import StoredTensors


def nf4_changes(
    skeleton: PreTrainedModel,
    base: StoredTensors,
    config: BitsAndBytesConfig,
    device: torch.device,
    *,
    experts: bool,
) -> dict[str, Change]:
    """Blocks are cut from a weight as it is loaded, which may be a part of a stored tensor."""
    stored = weight_reader(skeleton, base)

    def read(key: str, inputs_first: bool, _expert: int | None) -> torch.Tensor:
        weight = stored(key)
        values = through_nf4(weight.T if inputs_first else weight, config, device)
        return values.T if inputs_first else values

    changes = {}
    for name in nf4_modules(skeleton, config):
        module, key = skeleton.get_submodule(name), f"{name}.weight"
        shape = skeleton.get_parameter(key).shape
        changes[key] = Change(shape, True, partial(read, key, isinstance(module, Conv1D)))
    if not (fused := packable_experts(skeleton) if experts else []):
        return changes
    files = ExpertFiles(skeleton, base)

    def read_expert(key: str, expert: int | None) -> torch.Tensor:
        if expert is None:
            return torch.stack([read_expert(key, own) for own in range(changes[key].shape[0])])
        nf4 = Nf4((weight := files.read(key, expert)).shape, config.bnb_4bit_compute_dtype)
        return nf4.unpack(nf4.pack(weight.to(device))[None])[0].cpu()

    for key in fused:
        changes[key] = Change(skeleton.get_parameter(key).shape, True, partial(read_expert, key))
    return changes
