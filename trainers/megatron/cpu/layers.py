"""Transformer Engine's layers, as far as megatron-core uses them, in plain torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class _Layer(nn.Module):
    """What Megatron expects of every layer about FP8, which is never on here."""

    fp8 = fp8_calibration = False

    def __init__(self) -> None:
        super().__init__()
        self.fp8_meta = {"fp8_checkpoint": False}

    def init_fp8_metadata(self, **_: Any) -> None:
        pass

    def get_extra_state(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        pass


class _Product(_Layer):
    """Holds weights that are cut by column, by row, or not at all. They start at zero: every one is
    then loaded from the model's files, or drawn by name."""

    def __init__(
        self, in_features: int, out_features: int, names: list[str], options: dict[str, Any]
    ) -> None:
        super().__init__()
        self.tp_group = options.get("tp_group")
        self.tp_size = self.tp_group.size() if self.tp_group else options.get("tp_size", 1)
        self.parallel_mode = options.get("parallel_mode")
        self.sequence_parallel = self.tp_size > 1 and options.get("sequence_parallel", False)
        self.use_bias = options.get("bias", True)
        self.return_bias = options.get("return_bias", False)
        self.ub_name = options.get("ub_name")
        by_row, by_column = self.parallel_mode == "row", self.parallel_mode == "column"
        self.in_features = in_features // (self.tp_size if by_row else 1)
        self.out_features = out_features // (self.tp_size if by_column else 1)
        dtype = options.get("params_dtype")
        for name in names:
            weight = nn.Parameter(torch.zeros(self.out_features, self.in_features, dtype=dtype))
            vars(weight).update(
                tensor_model_parallel=True, partition_dim=int(by_row), partition_stride=1
            )
            bias = torch.zeros(self.out_features if self.use_bias else 0, dtype=dtype)
            if self.use_bias:
                bias = nn.Parameter(bias)
            if by_column:
                vars(bias).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)
            elif by_row:
                vars(bias).update(sequence_parallel=self.sequence_parallel)
            setattr(self, f"weight{name}", weight)
            setattr(self, f"bias{name}", bias)

    def multiply(self, inputs: torch.Tensor, name: str = "") -> torch.Tensor:
        from megatron.core.tensor_parallel import mappings

        mode = self.parallel_mode if self.tp_size > 1 else None
        if mode == "column":
            spread = (
                mappings.gather_from_sequence_parallel_region
                if self.sequence_parallel
                else mappings.copy_to_tensor_model_parallel_region
            )
            inputs = spread(inputs, group=self.tp_group)
        outputs = F.linear(inputs, getattr(self, f"weight{name}"))
        if mode == "row":
            collect = (
                mappings.reduce_scatter_to_sequence_parallel_region
                if self.sequence_parallel
                else mappings.reduce_from_tensor_model_parallel_region
            )
            outputs = collect(outputs, group=self.tp_group)
        adds_bias = self.use_bias and not self.return_bias
        return outputs + getattr(self, f"bias{name}") if adds_bias else outputs


class Linear(_Product):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, [""], options)

    def forward(self, inputs: torch.Tensor, **_: Any) -> Any:
        return (self.multiply(inputs), self.bias) if self.return_bias else self.multiply(inputs)


class GroupedLinear(_Product):
    def __init__(self, num_gemms: int, in_features: int, out_features: int, **options: Any) -> None:
        self.num_gemms = num_gemms
        super().__init__(in_features, out_features, list(map(str, range(num_gemms))), options)

    def forward(self, inputs: torch.Tensor, m_splits: Any, **_: Any) -> Any:
        groups = inputs.split([int(rows) for rows in m_splits])
        outputs = torch.cat([self.multiply(rows, str(index)) for index, rows in enumerate(groups)])
        biases = [getattr(self, f"bias{index}") for index in range(self.num_gemms)]
        return (outputs, biases) if self.return_bias else outputs


def _norm_parameters(
    width: int, with_bias: bool, options: dict[str, Any]
) -> list[nn.Parameter | None]:
    """Under sequence parallelism each rank sees other tokens, so Megatron must sum their gradients."""
    weight, bias = (
        nn.Parameter(torch.zeros(width, dtype=options.get("params_dtype"))) for _ in "wb"
    )
    for parameter in (weight, bias):
        vars(parameter).update(sequence_parallel=options.get("sequence_parallel", False))
    return [weight, bias if with_bias else None]


def _normalize(layer: Any, inputs: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    gain = weight.float() + layer.zero_centered_gamma
    if bias is None:
        return F.rms_norm(inputs.float(), gain.shape, gain, layer.eps).to(inputs.dtype)
    return F.layer_norm(inputs.float(), gain.shape, gain, bias.float(), layer.eps).to(inputs.dtype)


class RMSNorm(_Layer):
    def __init__(self, normalized_shape: int = 0, eps: float = 1e-5, **options: Any) -> None:
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, options.get("zero_centered_gamma", False)
        width = options.get("hidden_size", normalized_shape)
        self.weight, self.bias = _norm_parameters(width, isinstance(self, LayerNorm), options)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return _normalize(self, inputs, self.weight, self.bias)


class LayerNorm(RMSNorm):
    pass


class LayerNormLinear(_Product):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, [""], options)
        self.eps, self.normalization = options["eps"], options["normalization"]
        self.zero_centered_gamma = options["zero_centered_gamma"]
        self.return_layernorm_output = options["return_layernorm_output"]
        self.layer_norm_weight, self.layer_norm_bias = _norm_parameters(
            in_features, self.normalization == "LayerNorm", options
        )

    def forward(self, inputs: torch.Tensor, **_: Any) -> Any:
        normalized = _normalize(self, inputs, self.layer_norm_weight, self.layer_norm_bias)
        outputs = self.multiply(normalized)
        extras = [self.bias] * self.return_bias + [normalized] * self.return_layernorm_output
        return (outputs, *extras) if extras else outputs


class DotProductAttention(_Layer):
    """Causal. For packed rows, [tokens, heads, width] in, [tokens, heads * width] out."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.scale, self.dropout = (
            options.get("softmax_scale"),
            options.get("attention_dropout", 0.0),
        )
        self.window = options.get("window_size")
        if options.get("softmax_type", "vanilla") != "vanilla":
            raise NotImplementedError("Megatron's CPU mode has no attention sinks")

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **options: Any
    ) -> torch.Tensor:
        if options.get("qkv_format") != "thd":  # [tokens, rows, heads, width]
            rows_first = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
            return self._attend(*rows_first).permute(2, 0, 1, 3).flatten(2)
        lengths = options["cu_seqlens_q"].diff().tolist()
        rows = zip(*(t.transpose(0, 1).split(lengths, 1) for t in (query, key, value)), strict=True)
        return torch.cat([self._attend(*row).transpose(0, 1).flatten(1) for row in rows])

    def _attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        visible = torch.ones(query.shape[-2], query.shape[-2], dtype=torch.bool).tril()
        if self.window and self.window[0] >= 0:
            visible = visible.triu(-self.window[0])
        dropout = self.dropout if self.training else 0.0
        return F.scaled_dot_product_attention(
            query, key, value, visible, dropout, scale=self.scale, enable_gqa=True
        )
