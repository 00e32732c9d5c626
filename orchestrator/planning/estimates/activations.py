"""The bytes that a layer takes for each token, counted from the tensors that its code makes.

`python -m benchmarks.trace --explain` lists the real ones.
"""

import math
from dataclasses import dataclass

from orchestrator.planning.estimates.workload import Workload
from orchestrator.planning.hardware import FLOAT32
from orchestrator.planning.shape import Layer, Matrix, Scan
from trainers.job import DELTA_RULE_CHUNK


@dataclass(frozen=True)
class Activations:
    saved: float
    """From forward to backward."""
    transient: float = 0
    """The most that one operation takes beside that: its gradients, above all."""


def activations_of(work: Workload, layer: Layer) -> Activations:
    mixing, scan = _mixing(work, layer), _scan(work, layer.scan)
    dense, routed = _dense(work, layer), _experts(work, layer)
    around = _norms(work, layer) + _streams(work) + _dora(work, layer)
    # Backward meets the MLP first, and has freed what that saved before it comes to attention.
    in_mixer = max(mixing.transient, scan.transient) - dense.saved - routed.saved
    gradients = 2 * work.shape.residual_width * work.itemsize
    saved = around + mixing.saved + scan.saved + dense.saved + routed.saved
    return Activations(saved, max(dense.transient, routed.transient, in_mixer) + gradients)


def _norms(work: Workload, layer: Layer) -> float:
    """A fused norm, ours or Transformer Engine's, keeps its input; others keep it in float32."""
    if work.megatron or work.shape.fused_norms:
        return layer.norm_width * work.itemsize
    return layer.norm_width * (FLOAT32 + work.full * work.itemsize)


def _dora(work: Workload, layer: Layer) -> float:
    """A magnitude's gradient needs its layer's output; and the gate is not fused, so `down` keeps its input."""
    if not (work.config.lora and work.config.lora.dora):
        return 0
    adapted = [matrix for matrix in layer.matrices if matrix.adapted]
    gated = sum(matrix.inputs for matrix in adapted if matrix.name.endswith("down_proj"))
    return (sum(matrix.outputs for matrix in adapted) + gated) * work.itemsize


def _streams(work: Workload) -> float:
    """Twice in a layer, hyper-connections keep the streams, also in float32, and a block's output."""
    shape, size = work.shape, work.itemsize
    if shape.residual_width == shape.hidden:
        return 0
    return 2 * (shape.residual_width * (size + FLOAT32 * (1 + work.full)) + shape.hidden * size)


def _mixing(work: Workload, layer: Layer) -> Activations:
    into, out_of = _sides([matrix for matrix in layer.matrices if matrix.attention])
    if layer.kind == "linear_attention" and hasattr(work.shape.text_config, "linear_key_head_dim"):
        own = _delta_rule(work)
    elif work.shape.fused_attention or work.megatron:
        own = _fused_attention(work, into, out_of)
    else:
        own = _eager_attention(work, layer, out_of)
    repeats = 1 if work.megatron or work.shape.packs_rows else work.layout.cp
    saved = own.saved + _inputs(work, into) * work.itemsize
    return Activations(repeats * saved, repeats * own.transient)


def _fused_attention(work: Workload, into: list[Matrix], out_of: list[Matrix]) -> Activations:
    """Queries, keys, values and the output. Backward sums the queries' gradient in float32."""
    size, output = work.itemsize, sum(matrix.inputs for matrix in out_of)
    # A gate comes with the queries, and makes a second output.
    gated = any(m.name.endswith("q_proj") and m.outputs == 2 * output for m in into)
    saved = sum(matrix.outputs for matrix in into) + output + gated * _inputs(work, out_of)
    return Activations(saved * size, output * (4 * size + FLOAT32))


def _eager_attention(work: Workload, layer: Layer, out_of: list[Matrix]) -> Activations:
    """Every head's score for every key is a tensor."""
    shape, size, text = work.shape, work.itemsize, work.shape.text_config
    rate = (getattr(text, "compress_rates", None) or {}).get(layer.kind)
    keys = work.length + (work.length // rate if rate else 0)
    scores = shape.heads * keys
    width = shape.heads * shape.head_dim(text)
    # The queries; and keys and values, repeated for every head.
    saved = (3 * width + _inputs(work, out_of)) * size
    if hasattr(text, "compress_rates"):
        # DeepSeek V4 norms its queries, and has one key, which a single row need not repeat.
        saved += width * (FLOAT32 + size) - 2 * width * size * (work.sequences == 1)
        # Backward holds three such tensors in float32, in place of the softmax and its half copy.
        return Activations(saved + scores * (FLOAT32 + size), scores * (2 * FLOAT32 - size))
    # Scores as capped, as masked and as weights. Packed rows attend one by one.
    stages = 2 + bool(getattr(text, "attn_logit_softcapping", None))
    return Activations(
        saved + scores * (stages * FLOAT32 + size), scores * 2 * FLOAT32 / work.sequences
    )


def _delta_rule(work: Workload) -> Activations:
    """Qwen3.5's linear attention: a convolution, the gated delta rule, and a gated norm."""
    shape, size, text = work.shape, work.itemsize, work.shape.text_config
    key, value, chunk = text.linear_key_head_dim, text.linear_value_head_dim, DELTA_RULE_CHUNK
    heads, state = text.linear_num_value_heads, key * value / chunk
    convolved = 2 * text.linear_num_key_heads * key + heads * value
    convolution = convolved * size * (1 if shape.fused_convolution or work.megatron else 2)
    # Its input, the gate and the result; ours keeps the normed input too, and none in float32.
    norm = value * (3 * FLOAT32 + (2 + work.full) * size if work.megatron else 4 * size)
    if shape.fused_delta_rule or work.megatron:
        # The kernel keeps its inputs and one triangular system, and finds the states again.
        rule = (2 * key + value + chunk) * size
        transient = (5 * key + 5 * value + 2 * state) * size - norm
    else:
        # In float32: queries and keys at 8 stages, values at 3, five matrices within each chunk,
        # and each chunk's state.
        padded = whole_chunks(work.length, chunk) / work.length
        rule = (8 * key + 3 * value + 5 * chunk + state) * FLOAT32 * padded
        transient = (4 * key + 3 * value + chunk) * FLOAT32 * padded - norm
    return Activations(convolution + heads * (rule + norm), heads * transient)


def _scan(work: Workload, scan: Scan | None) -> Activations:
    """Mamba-2. Its kernel keeps little beside the matmuls, which are counted with the MLP's."""
    if scan is None or work.shape.fused_scan or work.megatron:
        return Activations(0)
    width, depth, chunk = scan.head_dim, scan.ssm_state_size, scan.chunk_size
    # In float32: three matrices within each chunk, B and C at 5 stages, the input at 7 with its
    # gated norm, and each chunk's state twice.
    floats = 3 * chunk + 5 * depth + 7 * width + 2 * width * depth / chunk
    size = scan.num_heads * FLOAT32 * whole_chunks(work.length, chunk) / work.length
    return Activations(floats * size, 2 * chunk * size)


def whole_chunks(length: int, chunk: int) -> int:
    """A row's length, once it is padded for a recurrent layer."""
    return math.ceil(length / chunk) * chunk


def _dense(work: Workload, layer: Layer) -> Activations:
    saved = _mlp_elements(work, layer.mlp)
    widest = max((matrix.outputs for matrix in layer.mlp), default=0)
    if work.megatron or not work.shape.fused_mlp:
        return Activations(saved * work.itemsize, 2 * widest * work.itemsize)
    # It keeps no activated gate, and LoRA's backward works out the product again.
    _, out_of = _sides(layer.mlp)
    inner = sum(matrix.inputs for matrix in out_of)
    again = _inputs(work, out_of) if work.config.lora and not work.config.lora.dropout else 0
    kept = saved - inner - again
    return Activations(kept * work.itemsize, (3 * inner + again) * work.itemsize)


def _experts(work: Workload, layer: Layer) -> Activations:
    shape, size = work.shape, work.itemsize
    if not (matrices := layer.experts):
        return Activations(0)
    if matrices[0].copies == 1:  # Each expert is a module.
        matrices = matrices[: len(matrices) // shape.experts]
    # Megatron weights an expert's inner state, and transformers its output, which is so kept.
    visit = _mlp_elements(work, matrices) + (0 if work.megatron else shape.hidden)
    clamped = hasattr(shape.text_config, "swiglu_limit")
    if shape.standard_experts and not (work.megatron or clamped):  # Their gate is fused.
        visit -= sum(matrix.inputs for matrix in matrices if matrix.is_output)
    saved = shape.top_k * visit * size + shape.experts * FLOAT32
    return Activations(saved, shape.top_k * 3 * shape.hidden * size)


def _mlp_elements(work: Workload, matrices: list[Matrix]) -> float:
    """The activation function keeps its inputs; unless it is Megatron's, its own result too."""
    into, out_of = _sides(matrices)
    inner = sum(matrix.outputs for matrix in into)
    clamped = hasattr(work.shape.text_config, "swiglu_limit")
    activated = 0 if work.megatron else clamped * inner + sum(m.inputs for m in out_of)
    return inner + activated + _inputs(work, into) + _inputs(work, out_of)


def _sides(matrices: list[Matrix]) -> tuple[list[Matrix], list[Matrix]]:
    """A block's input projections, and its output projections."""
    return [m for m in matrices if not m.is_output], [m for m in matrices if m.is_output]


def _inputs(work: Workload, matrices: list[Matrix]) -> int:
    """A matmul keeps its input if it trains. Those of one width in a block read the same tensor."""
    trained = [matrix for matrix in matrices if work.full or matrix.adapted]
    masked = [m.inputs for m in trained if work.config.lora and work.config.lora.dropout]
    # Dropout gives each its own copy, and keeps a byte for each element.
    return round(sum(masked) * (1 + 1 / work.itemsize)) or sum({m.inputs for m in trained})
