"""Puts a PEFT LoRA adapter on a loaded base, sharded or not, and takes it off again."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, LoraModel
from peft.tuners.lora import LoraLayer
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel

from trainers.job import LoraSpec, ModelSpec
from trainers.modeling.dora import MAGNITUDE, add_magnitudes
from trainers.modeling.expert_lora import divide_factors, use_factored_forward
from trainers.modeling.experts import packing_of
from trainers.modeling.lora_linear import use_fused_forward
from trainers.modeling.module_map import is_within
from trainers.modeling.precision import in_half
from trainers.modeling.token_rows import ROWS, add_token_rows

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
NAME = "default"
RATE_RATIO = "raysft_rate_ratio"
"""On a parameter, its learning rate over the step's."""


class Adapter:
    """Its first values are those of stock PEFT after `torch.manual_seed(seed)`, on any engine."""

    def __init__(
        self,
        model: PreTrainedModel,
        spec: LoraSpec,
        seed: int,
        device: torch.device,
        whole: Callable[[nn.Parameter], torch.Tensor],
        *,
        start: Path | None = None,
        divided: bool = False,
        blank: bool = False,
    ) -> None:
        """`start` is a stored adapter, whose values it takes instead. If `blank`, the caller gives them.

        If `divided`, the factors of experts go with them to their owners.
        """
        self._model, self._spec = model, spec
        dtype = model.get_input_embeddings().weight.dtype
        tree = [(module, dict(module.named_children())) for module in model.modules()]
        saved = [name for name, _ in model.named_modules() if name.endswith(spec.saved_modules)]
        # PEFT rewrites the targets of MoE models that it recognises; a bare holder hides the model.
        holder = nn.ModuleDict({"model": model})
        with _seen_unsharded(model, saved, whole):
            torch.manual_seed(seed)
            LoraModel(holder, self._config(spec.modules, spec.expert_parameters, 0.0), NAME)
        self.layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
        for layer in self.layers if spec.dropout else ():
            layer.lora_dropout[NAME] = nn.Dropout(spec.dropout)
        self._undo, of_base = ExitStack(), None if start or blank else whole
        if spec.dora:
            add_magnitudes(self.layers, NAME, of_base)
        else:
            use_fused_forward(model, NAME)
        if spec.token_tables:
            add_token_rows(model, spec, NAME, of_base, self._undo)
        if start:
            _take_values(model, start)
        if divided:
            divide_factors(model, NAME, device)
        self._wrapped = [
            (parent, name, child)
            for parent, children in tree
            for name, child in children.items()
            if getattr(parent, name) is not child
        ]

        self.parameters = {
            _file_key(name): parameter
            for name, parameter in model.named_parameters()
            if f".{NAME}." in name
        }
        self.buffers = {
            _file_key(name): buffer
            for name, buffer in model.state_dict(keep_vars=True).items()
            if f".{NAME}." in name and not isinstance(buffer, nn.Parameter)
        }
        for name, parameter in self.parameters.items():
            parameter.data = parameter.data.to(device, torch.float32)
            parameter.requires_grad_(True)
            if ".lora_B." in name or parameter.ndim == 1:  # As in PEFT's LoRA+.
                setattr(parameter, RATE_RATIO, spec.plus_ratio)
        self._undo.enter_context(use_factored_forward(model, NAME))
        # The layers whose forward is ours cast their weights themselves.
        ours = [layer for layer in self.layers if "forward" in vars(layer)]
        masters = set(self.parameters.values()) - {p for m in ours for p in m.parameters()}
        self._undo.enter_context(in_half(model, masters, dtype))

    def remove(self) -> None:
        """It keeps its values."""
        self._undo.close()
        for parent, name, child in self._wrapped:
            setattr(parent, name, child)

    def write_config(self, folder: Path, base: ModelSpec) -> None:
        # Stock PEFT takes a dense or shared MLP's projections for the experts' of the same name.
        # Named as parameters they load as what they are, from the same tensors.
        misread = [name for name in self._spec.modules if self._peft_rewrites(name)]
        parameters = (*self._spec.expert_parameters, *(f"{name}.weight" for name in misread))
        modules = tuple(name for name in self._spec.modules if name not in misread)
        # PEFT refuses dropout on parameters, even for inference.
        config = self._config(modules, parameters, 0.0 if parameters else self._spec.dropout)
        config.base_model_name_or_path = base.origin or str(base.folder)
        config.revision = base.revision
        config.inference_mode, config.use_dora = True, self._spec.dora
        config.trainable_token_indices = trainable_tokens(self._spec)
        config.save_pretrained(str(folder))

    def _peft_rewrites(self, target: str) -> bool:
        config = LoraConfig(target_modules=[target])
        try:
            convert_peft_config_for_transformers(config, self._model, None)
        except ValueError:
            return True
        return not config.target_modules

    def _config(
        self, modules: tuple[str, ...], parameters: tuple[str, ...], dropout: float
    ) -> LoraConfig:
        spec = self._spec
        return LoraConfig(
            task_type="CAUSAL_LM",
            r=spec.rank,
            lora_alpha=int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
            lora_dropout=dropout,
            use_rslora=spec.rslora,
            target_modules=list(modules),
            target_parameters=list(parameters) or None,
            modules_to_save=list(spec.saved_modules) or None,
        )


def trainable_tokens(spec: LoraSpec) -> dict[str, list[int]] | None:
    """As PEFT's settings hold them."""
    return {table: list(spec.tokens) for table in spec.token_tables} or None


def read_spec(folder: Path) -> LoraSpec:
    """The inverse of `Adapter.write_config`."""
    config = json.loads((folder / CONFIG_FILE).read_text())
    parameters = config["target_parameters"] or []
    tables = config.get("trainable_token_indices") or {}
    linears = [name.removesuffix(".weight") for name in parameters if name.endswith(".weight")]
    return LoraSpec(
        rank=config["r"],
        alpha=config["lora_alpha"],
        modules=(*(config["target_modules"] or []), *linears),
        expert_parameters=tuple(name for name in parameters if not name.endswith(".weight")),
        saved_modules=tuple(config["modules_to_save"] or []),
        rslora=config["use_rslora"],
        dora=config.get("use_dora", False),
        tokens=tuple(next(iter(tables.values()), ())),
        token_tables=tuple(tables),
    )


def _take_values(model: nn.Module, folder: Path) -> None:
    """While the adapter's tensors are still whole, whatever the engine."""
    stored = load_file(folder / WEIGHTS_FILE)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if f".{NAME}." in name:
            dtype = torch.float32 if isinstance(tensor, nn.Parameter) else tensor.dtype
            tensor.data = stored[_file_key(name)].to(tensor.device, dtype, copy=True)


def _file_key(name: str) -> str:
    name = name.replace(f".modules_to_save.{NAME}.", ".").replace(f".{NAME}.", ".")
    if name.endswith((f".{MAGNITUDE}.weight", f".{ROWS}.weight")):
        name = name.removesuffix(".weight")
    return f"base_model.model.{name}"


@contextmanager
def _seen_unsharded(
    model: nn.Module, copied: list[str], whole: Callable[[nn.Parameter], torch.Tensor]
) -> Iterator[None]:
    """Shows PEFT weights of the full shape. Only those that it will copy hold real values."""
    originals = []
    for name, module in model.named_modules():
        slots = module._parameters
        for key, parameter in list(slots.items()):
            if parameter is None:
                continue
            originals.append((slots, key, parameter))
            packing = packing_of(module, key, parameter)
            shape = getattr(parameter, "ds_shape", parameter.shape)
            shape = (*shape[:-1], *packing.shape) if packing else shape
            if not is_within(name, copied):
                stand_in = torch.zeros(()).expand(shape)
            elif packing:
                stand_in = packing.unpack(torch.atleast_2d(whole(parameter))).view(shape)
            else:
                stand_in = whole(parameter)
            slots[key] = nn.Parameter(stand_in, requires_grad=False)
    try:
        yield
    finally:
        for slots, key, parameter in originals:
            slots[key] = parameter
