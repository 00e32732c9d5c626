"""A model's sizes, read from its modules on the meta device."""

import json
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from importlib.metadata import distributions
from itertools import chain, repeat
from types import SimpleNamespace
from typing import Any

from orchestrator.planning.quantized_files import stored_bytes
from trainers.job import LoraSpec

# These lead back to the hidden state, and their outputs are only added to it.
OUTPUT_PROJECTIONS = ("o_proj", "o_b_proj", "out_proj", "down_proj")
FP4_BYTES = 1 / 2 + 1 / 32  # With a scale for each block of 32.


@dataclass(frozen=True)
class Matrix:
    name: str
    """Within its layer, such as `.mlp.up_proj`. So layers that are alike are equal."""
    inputs: int
    outputs: int
    copies: int = 1
    """One for each expert, in a fused weight."""
    routed: bool = False
    attention: bool = False
    adapted: bool = False

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * self.copies

    @property
    def is_output(self) -> bool:
        return self.name.endswith(OUTPUT_PROJECTIONS)

    def adapter_parameters(self, rank: int, *, own_input: bool = True) -> int:
        """LoRA's A and B. Matrices that are fused have one A between them."""
        return self.adapted * rank * self.copies * (own_input * self.inputs + self.outputs)


@dataclass(frozen=True)
class Scan:
    """A Mamba-2 mixer's sizes, by the names that all of transformers' have for them."""

    num_heads: int
    head_dim: int
    ssm_state_size: int
    chunk_size: int


@dataclass(frozen=True)
class Layer:
    matrices: tuple[Matrix, ...]
    other_parameters: int
    norm_width: int
    """Of all its norms together."""
    kind: str = "full_attention"
    """As in transformers' `layer_types`."""
    scan: Scan | None = None

    @cached_property
    def parameters(self) -> int:
        return sum(matrix.parameters for matrix in self.matrices) + self.other_parameters

    @cached_property
    def experts(self) -> list[Matrix]:
        return [matrix for matrix in self.matrices if matrix.routed]

    @cached_property
    def mlp(self) -> list[Matrix]:
        return [matrix for matrix in self.matrices if not (matrix.attention or matrix.routed)]


@dataclass(frozen=True)
class ModelShape:
    kind: str
    layers: tuple[Layer, ...]
    parameters: int
    saved_parameters: int
    """In `lora.modules_to_save`."""
    hidden: int
    residual_width: int
    """Wider than `hidden` where several residual streams pass between layers."""
    vocabulary: int
    tied: bool
    heads: int
    experts: int
    top_k: int
    standard_experts: bool
    """Whether they are fused, and run through transformers' interface for experts."""
    stored_expert_bytes: float | None
    """For each of their weights, if the files hold them quantized."""
    stored_linear_bytes: float | None
    """Likewise for linear layers, if those can stay so."""
    fused_attention: bool
    fused_norms: bool
    fused_mlp: bool
    drops_out: bool
    """Whether the model itself draws random numbers in training."""
    text_config: Any
    """Its settings alone, so that a shape can be used where transformers is not imported."""
    fused_delta_rule: bool
    fused_convolution: bool
    fused_scan: bool
    """Whether flash-linear-attention, causal-conv1d and mamba-ssm are installed where the plan is made."""

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def packs_rows(self) -> bool:
        """As far as can be known before the probe. If not, `cp` leaves attention whole on each rank."""
        return not hasattr(self.text_config, "index_topk")

    def head_dim(self, config: Any) -> int:
        """Of `text_config`, or of one layer's own."""
        return getattr(config, "head_dim", None) or self.hidden // self.heads

    @cached_property
    def matrices(self) -> list[Matrix]:
        return [matrix for layer in self.layers for matrix in layer.matrices]

    @cached_property
    def largest_matrix(self) -> int:
        return max(matrix.parameters for matrix in self.matrices)

    @cached_property
    def largest_layer(self) -> int:
        return max(layer.parameters for layer in self.layers)

    @cached_property
    def expert_parameters(self) -> int:
        return sum(matrix.parameters for matrix in self.matrices if matrix.routed)

    @cached_property
    def outside_layers(self) -> int:
        return self.parameters - sum(layer.parameters for layer in self.layers)

    @property
    def active_parameters(self) -> float:
        """Those that one token is multiplied by."""
        dense = self.parameters - self.outside_layers - self.expert_parameters
        return dense + self.expert_parameters * self.top_k / max(1, self.experts) + self.embedding


def shape_of(skeleton: Any, lora: LoraSpec | None) -> ModelShape:
    from trainers.modeling.module_map import is_within, map_modules
    from trainers.modeling.quantized_experts import packable_experts
    from trainers.modeling.recognition import mlp_activation, norm_of
    from trainers.modeling.routing import expert_count

    module_map, text = map_modules(skeleton), skeleton.config.get_text_config()
    experts = expert_count(skeleton.config) if module_map.routers else 0
    targets = tuple(f".{name}" for name in (*lora.modules, *lora.expert_parameters)) if lora else ()
    attention = set(module_map.attention_linears)

    def matrix(name: str, prefix: str) -> Matrix:
        if name in module_map.expert_parameters:
            copies, outputs, inputs = skeleton.get_parameter(name).shape
            if getattr(skeleton.get_submodule(name.rpartition(".")[0]), "is_transposed", False):
                inputs, outputs = outputs, inputs
        else:
            copies, (outputs, inputs) = 1, skeleton.get_submodule(name).weight.shape
        adapted = f".{name}".endswith(targets)
        own, routed = name.removeprefix(prefix), ".experts." in name
        return Matrix(own, inputs, outputs, copies, routed, name in attention, adapted)

    names = module_map.linears + module_map.odd_linears + module_map.expert_parameters
    kinds = chain(getattr(text, "layer_types", None) or (), repeat("full_attention"))
    layers = []
    for prefix, kind in zip(module_map.layers, kinds, strict=False):
        matrices = tuple(matrix(name, prefix) for name in names if name.startswith(f"{prefix}."))
        layers.append(_layer_of(skeleton.get_submodule(prefix), kind, matrices, text.hidden_size))
    saved = [
        name for name, _ in skeleton.named_modules() if lora and name.endswith(lora.saved_modules)
    ]
    every_weight = skeleton.named_parameters(remove_duplicate=False)
    embeddings, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    chances = [getattr(m, "p", 0) for m in skeleton.modules() if "Dropout" in type(m).__name__]
    chances += [getattr(text, name, 0) for name in ("attention_dropout", "router_jitter_noise")]
    return ModelShape(
        kind=text.model_type.removesuffix("_text"),
        layers=tuple(layers),
        parameters=sum(weight.numel() for weight in skeleton.parameters()),
        saved_parameters=sum(
            weight.numel() for name, weight in every_weight if is_within(name, saved)
        ),
        hidden=text.hidden_size,
        residual_width=text.hidden_size * getattr(text, "hc_mult", 1),
        vocabulary=embeddings.weight.shape[0],
        tied=head is None or head.weight is embeddings.weight,
        heads=text.num_attention_heads,
        experts=experts,
        top_k=getattr(text, "num_experts_per_tok", 1) if experts else 0,
        standard_experts=bool(packable_experts(skeleton)),
        stored_expert_bytes=stored_expert_bytes(skeleton.config),
        stored_linear_bytes=stored_bytes(
            getattr(skeleton.config, "quantization_config", None) or {}
        ),
        fused_attention=bool(skeleton._supports_sdpa)
        and not getattr(text, "attn_logit_softcapping", None),
        fused_norms=any(map(norm_of, skeleton.modules())),
        fused_mlp=any(map(mlp_activation, skeleton.modules())),
        drops_out=any(chances),
        text_config=_settings_of(text),
        fused_delta_rule=any(distributions(name="fla-core")),
        fused_convolution=any(distributions(name="causal-conv1d")),
        fused_scan=any(distributions(name="mamba-ssm")),
    )


def stored_expert_bytes(config: Any) -> float | None:
    if not (stored := getattr(config, "quantization_config", None)):
        return None
    if own := stored_bytes(stored):
        # transformers leaves fused experts out when it saves a model in bitsandbytes.
        older = str(getattr(config, "transformers_version", None) or "5").startswith("4.")
        return own if older or "bnb_4bit_quant_type" not in stored else None
    fp4 = stored.get("quant_method") == "mxfp4" or getattr(config, "expert_dtype", None) == "fp4"
    return FP4_BYTES if fp4 else 1


def _settings_of(config: Any, *, with_layers: bool = True) -> SimpleNamespace:
    """As its attributes give them: also by their other names, and those that it works out."""
    settings = SimpleNamespace(__module__=type(config).__module__)
    for name in {*dir(config), *config.attribute_map}:
        with suppress(Exception):  # Some are no plain values, and some differ from layer to layer.
            if not name.startswith("_"):
                setattr(settings, name, json.loads(json.dumps(getattr(config, name))))
    if with_layers:
        settings.per_layer_config = [
            settings if own is config else _settings_of(own, with_layers=False)
            for own in config.per_layer_config
        ]
    return settings


def _layer_of(module: Any, kind: str, matrices: tuple[Matrix, ...], hidden: int) -> Layer:
    weights = dict(module.named_parameters())
    other = sum(w.numel() for w in weights.values()) - sum(m.parameters for m in matrices)
    norms = sum("norm" in name and w.shape == (hidden,) for name, w in weights.items())
    normed = tuple(f".{x}_proj" for x in "qk" if any(f".{x}_norm." in name for name in weights))
    heads_width = sum(m.outputs for m in matrices if m.name.endswith(normed))
    sizes = [field.name for field in fields(Scan)]
    mixers = (vars(m) for m in module.modules() if all(size in vars(m) for size in sizes))
    scan = next((Scan(*(mixer[size] for size in sizes)) for mixer in mixers), None)
    return Layer(matrices, other, max(2, norms) * hidden + heads_width, kind, scan)
