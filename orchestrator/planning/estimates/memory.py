"""Each rank's peak memory, by part, from the model's shapes. The only constants are sizes in bytes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.planning.estimates.activations import activations_of
from orchestrator.planning.estimates.weights import (
    fused_parameters,
    linear_unpacking_bytes,
    nf4_scale_bytes,
    saved_bytes,
    unpacking_bytes,
)
from orchestrator.planning.estimates.workload import Workload
from orchestrator.planning.hardware import FLOAT32, in_gib
from orchestrator.planning.shape import Layer
from trainers.job import DEEPSPEED_BUCKET, logits_per_chunk

ADAM_MOMENTS = 2 * FLOAT32
EIGHT_BIT_MOMENTS = 2 * (1 + FLOAT32 / 256)  # A block of 256 has one scale.


@dataclass(frozen=True)
class Memory:
    """In bytes, at the step's fullest moment. `host` is not on the device, and not part of `total`."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    buffers: float
    host: float

    @property
    def parts(self) -> dict[str, float]:
        return {name: size for name, size in vars(self).items() if name != "host"}

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def summary(self) -> dict[str, float]:
        sizes = {"memory": self.total, **self.parts}
        return {f"{name}_gib": in_gib(size) for name, size in sizes.items()}


def stage_memories(work: Workload) -> list[Memory]:
    """One for each pipeline rank; the ranks of one stage are alike."""
    if work.megatron:
        return [_megatron(work, rank) for rank in range(work.layout.pp)]
    return [_transformers(work)]


def _transformers(work: Workload) -> Memory:
    """The fullest of four moments."""
    shape, parallel, size = work.shape, work.config.parallel, work.itemsize
    rest = _at_rest(work)
    saved, in_layer = _activations(work, shape.layers)
    for_head, for_layer, for_gather = _gathered(work)
    # Quantized weights are unpacked one at a time.
    unpacked = linear_unpacking_bytes(work.config, work.packed_linears, shape.matrices, size)
    if work.packed_experts:
        largest = max(m.parameters for m in shape.matrices if m.routed) / work.layout.ep
        unpacked = max(unpacked, unpacking_bytes(work.config, largest, size))

    # Alone, a micro-batch makes its gradients as it frees its activations.
    standing = parallel.zero in (1, 3) or (parallel.engine == "ddp" and work.layout.world > 1)
    early = rest if standing or work.micro_batches > 1 else replace(rest, gradients=0)
    moments = (
        replace(early, activations=saved, logits=_head_loss(work), buffers=rest.buffers + for_head),
        replace(early, activations=saved, buffers=rest.buffers + for_gather),
        replace(early, activations=saved + in_layer, buffers=rest.buffers + for_layer + unpacked),
        replace(rest, buffers=rest.buffers + _after_backward(work)),
    )
    return max(moments, key=lambda memory: memory.total)


def _head_loss(work: Workload) -> float:
    shape, size = work.shape, work.itemsize
    chunks = math.ceil(work.tokens * shape.vocabulary / logits_per_chunk(on_gpu=work.on_gpu))
    # A chunk's gradient, and its logits.
    held = arriving = work.tokens * shape.vocabulary / chunks * size
    # The rows of special tokens go into a copy of the head.
    rows = bool(work.config.model.special_tokens) and not work.full
    if work.full or rows or shape.saved_parameters >= shape.embedding:  # The head's own gradient.
        held += shape.embedding * (FLOAT32 + rows * size)
        arriving = max(arriving, shape.embedding * size)
    return held + arriving + work.tokens * shape.hidden * (2 * size + FLOAT32)


def _at_rest(work: Workload) -> Memory:
    """Between two micro-batches."""
    shape, parallel, size = work.shape, work.config.parallel, work.itemsize
    world, shards, trained = work.layout.world, work.shards, work.trained_parameters
    deepspeed = parallel.engine == "deepspeed"

    stored = FLOAT32 if work.full and not deepspeed else size
    saved = saved_bytes(work.packed_linears, shape.matrices, stored)
    fused, ep = fused_parameters(shape.matrices), work.layout.ep
    weights = ((shape.parameters - fused) * stored - saved) / shards
    weights += nf4_scale_bytes(work.config, shape.matrices)
    weights += fused * (work.packed_experts or stored) / (ep if work.divides_experts else shards)
    buffers = 0.0
    if deepspeed:
        weights += 0 if work.full else trained * size / shards
        gradients = trained * FLOAT32 / (1 if parallel.zero == 1 else world)
        # A float32 copy of each weight stands beside the moments.
        optimizer = trained * (FLOAT32 + ADAM_MOMENTS) / world
        buffers += min(DEEPSPEED_BUCKET, trained / 4) * FLOAT32 * (parallel.zero != 1)
    else:
        routed = work.trained_with_owners
        held = (trained - routed) / (shards if work.full else 1) + routed / ep
        weights += 0 if work.full else held * FLOAT32
        gradients, optimizer = held * FLOAT32, held * ADAM_MOMENTS
        if work.config.train.optimizer == "adamw_8bit":  # Embeddings keep theirs in float32.
            tables = min(shape.embedding, held if work.full else shape.saved_parameters)
            optimizer -= (held - tables) * (ADAM_MOMENTS - EIGHT_BIT_MOMENTS)
        if parallel.engine == "ddp" and world > 1 and work.micro_batches > 1:
            buffers += gradients  # DDP's buckets stand beside them until the last micro-batch.

    # A tensor as read, and as fused.
    host = 2 * max(shape.embedding, shape.largest_matrix) * stored + _unwritten(work)
    if parallel.offload_optimizer:
        host += (optimizer + trained * FLOAT32 / world) * (parallel.offload_optimizer == "cpu")
        optimizer, gradients = 0, 0 if parallel.zero == 3 else gradients
    if parallel.offload_parameters:
        host, weights = host + weights * (parallel.offload_parameters == "cpu"), 0
    return Memory(weights, gradients, optimizer, 0, 0, buffers, host)


def _gathered(work: Workload) -> tuple[float, float, float]:
    """Whole weights beside the shards: at the loss, in a layer's backward, and as they are gathered."""
    shape, parallel, size = work.shape, work.config.parallel, work.itemsize
    layer, root, head = shape.largest_layer, shape.outside_layers * size, shape.embedding * size
    if parallel.zero == 3 and (work.shards > 1 or parallel.offload_parameters):
        layer += max(work.adapter_parameters(x.matrices) for x in shape.layers)
        reduced = work.full * (layer * size + 2 * shape.largest_matrix * FLOAT32)
        if work.gathers_one_by_one:
            return head, layer * size + head + reduced, 0
        # Between two layers, both are whole, one still has the buffer that it arrived in, and a third
        # is arriving. A prefetch stops only after a whole tensor, which may be the head.
        whole = layer * size
        return head + 2 * whole, 3 * whole + reduced, 4 * whole + head
    if parallel.engine == "fsdp":
        largest = max(shape.layers, key=lambda x: x.parameters)
        fused = fused_parameters(largest.matrices)
        gathered = (layer - fused) * size - saved_bytes(work.packed_linears, largest.matrices, size)
        if work.divides_experts:
            layer -= fused
        else:
            gathered += fused * (work.packed_experts or size)
        # A gather arrives in one buffer, and is copied out of it. One rank alone needs none.
        arrives = work.shards > 1
        reduced = work.full * (head + layer * (size + FLOAT32))
        return root, root + (1 + arrives) * gathered + reduced, (1 + arrives) * root + gathered
    casts = root * (work.full and parallel.engine == "ddp" and size < FLOAT32)
    return casts, 0, 0


def _after_backward(work: Workload) -> float:
    """What reducing the last gradients, or the optimizer's step, takes."""
    shape, parallel, size = work.shape, work.config.parallel, work.itemsize
    if parallel.engine == "deepspeed":
        largest = max(shape.embedding, shape.largest_matrix) * work.full
        own = work.trained_parameters / work.layout.world * (not parallel.offload_optimizer)
        return max(largest * (size + 2 * FLOAT32), own * FLOAT32 * (parallel.zero == 2))
    if not work.full:  # FSDP2 joins an adapter's gradients, to exchange them at once.
        whole = (work.trained_parameters - work.trained_with_owners) * FLOAT32
        return whole * (parallel.engine == "fsdp" and work.layout.world > 1)
    whole = shape.outside_layers if parallel.engine == "fsdp" else shape.embedding
    return whole * (size + FLOAT32)


def _unwritten(work: Workload) -> float:
    """The part of a checkpoint that waits on the host to be written."""
    return min(work.trained_parameters * FLOAT32, 2**31 if work.full else math.inf)


def _megatron(work: Workload, rank: int) -> Memory:
    shape, layout, size = work.shape, work.layout, work.itemsize
    layers, letters = work.stage(rank)
    plain = [matrix for layer in layers for matrix in layer.matrices if not matrix.routed]
    experts = [matrix for layer in layers for matrix in layer.experts]
    tables = ("E" in letters or "m" in letters) + ("L" in letters)
    tables = min(tables, 1) if shape.tied else tables
    dense = (sum(m.parameters for m in plain) + tables * shape.embedding) / layout.tp
    dense += sum(layer.other_parameters for layer in layers)
    routed = sum(m.parameters for m in experts) / (layout.ep * layout.etp)
    weights = (dense + routed) * size
    if not work.full:
        dense, routed = work.adapter_parameters(plain), work.adapter_parameters(experts) / layout.ep
        weights += (dense + routed) * size
    # The distributed optimizer shares each parameter's state over the ranks that hold it.
    owned = dense / (layout.dense_dp * layout.cp) + routed / layout.expert_dp
    optimizer = owned * (ADAM_MOMENTS + (FLOAT32 if size < FLOAT32 else 0))

    # Until its first backward, a stage holds a micro-batch for each stage from it to the last.
    if layout.interleave == 1:
        waiting: float = layout.pp - rank
    else:
        waiting = layout.pp + (layout.pp - 2 * rank - 1) / layout.interleave
    saved, in_layer = _activations(work, layers)
    saved *= min(waiting, work.micro_batches)
    heads = letters.count("L") + letters.count("m")
    # As they come, and in float32 for the loss.
    logits = heads * work.tokens * shape.vocabulary * (size + FLOAT32)
    exchange = 2 * work.tokens * size * (shape.top_k * shape.hidden + shape.residual_width)
    host = 2 * shape.largest_layer * size / layout.ep + _unwritten(work)
    rest = Memory(weights, (dense + routed) * FLOAT32, optimizer, 0, 0, 0, host)
    moments = (
        replace(rest, activations=saved / layout.tp, logits=logits / layout.tp),
        replace(rest, activations=(saved + in_layer) / layout.tp, buffers=exchange / layout.tp),
    )
    return max(moments, key=lambda memory: memory.total)


def _activations(work: Workload, layers: Sequence[Layer]) -> tuple[float, float]:
    """What a micro-batch's forward saves, and the most that one layer's backward adds to that."""
    saved, peaks = 0.0, []
    layer_input = work.tokens * work.shape.residual_width * work.itemsize
    if not work.megatron:  # The first layer is given whole rows.
        saved += layer_input * work.layout.cp * (work.layout.cp > 1)
    recomputed = work.recompute * (len(layers) - work.kept_layers)
    kept = 0.0
    for (layer, again), count in Counter((x, n < recomputed) for n, x in enumerate(layers)).items():
        each = activations_of(work, layer)
        whole = work.tokens * each.saved + _casts(work, layer)
        saved += count * layer_input * again
        kept += count * whole * (not again)
        # The kept layers come first in backward, and have been freed when one is recomputed.
        peaks.append((again, work.tokens * each.transient + whole * again))
    return saved + kept, max((size - kept * again for again, size in peaks), default=0)


def _casts(work: Workload, layer: Layer) -> float:
    """Backward keeps the half-precision copies of weights that are trained in float32."""
    engine, owned = work.config.parallel.engine, layer.experts * work.divides_experts
    if work.itemsize == FLOAT32 or engine not in ("ddp", "fsdp"):
        return 0
    if work.full:  # FSDP2 gathers the others in half precision.
        trained = layer.parameters if engine == "ddp" else fused_parameters(owned) / work.layout.ep
    else:
        elsewhere = work.adapter_parameters(owned) * (1 - 1 / work.layout.ep)
        trained = work.adapter_parameters(layer.matrices) - elsewhere
    return trained * work.itemsize
