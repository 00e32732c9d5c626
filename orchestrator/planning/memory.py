"""Each rank's peak memory, by part, from the model's shapes. The only constants are sizes in bytes."""

from dataclasses import dataclass

from orchestrator.planning.shape import Layer
from orchestrator.planning.workload import Workload
from trainers.job import DEEPSPEED_BUCKET, LOGITS_PER_CHUNK

FLOAT32 = 4
ADAM_MOMENTS = 2 * FLOAT32
NF4_BYTES = 1 / 2
NF4_SCALE_BYTES = 1 / 64  # One byte for each block of 64, on every rank.


@dataclass(frozen=True)
class Memory:
    """In bytes. `host` is not on the device, and not part of `total`."""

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


def stage_memories(work: Workload) -> list[Memory]:
    """One for each pipeline rank; the ranks of one stage are alike."""
    if work.megatron:
        return [_megatron(work, rank) for rank in range(work.layout.pp)]
    return [_transformers(work)]


def answering_memory(work: Workload, workers: int) -> float:
    """Of a rank in a Megatron run's blind test, under FSDP2 and before any prompt's cache."""
    shape = work.shape
    adapter = 0 if work.full else work.trained_parameters * FLOAT32
    gathered = shape.outside_layers + 2 * max(layer.parameters for layer in shape.layers)
    return adapter + work.itemsize * (shape.parameters / workers + gathered * (workers > 1))


def _transformers(work: Workload) -> Memory:
    shape, parallel, size = work.shape, work.config.parallel, work.itemsize
    world, sharers, trained = work.layout.world, work.weight_sharers, work.trained_parameters
    deepspeed = parallel.engine == "deepspeed"
    matrices = [matrix for layer in shape.layers for matrix in layer.matrices]
    largest_layer = max(layer.parameters for layer in shape.layers)
    largest_tensor = max(shape.embedding, *(matrix.parameters for matrix in matrices))

    stored = FLOAT32 if work.full and not deepspeed else size
    nf4 = [m.parameters for m in matrices if work.config.model.quantize and m.copies == 1]
    base = (shape.parameters - sum(nf4)) * stored + sum(nf4) * NF4_BYTES
    weights = base / sharers + sum(nf4) * NF4_SCALE_BYTES
    buffers: float = max(nf4, default=0) * size  # One matrix is unpacked at a time.
    if deepspeed:
        weights += 0 if work.full else trained * size / sharers
        gradients = trained * size / (1 if parallel.zero == 1 else world)
        # A float32 copy of each weight, and at the step of each gradient, beside the moments.
        optimizer = trained * (2 * FLOAT32 + ADAM_MOMENTS) / world
        buffers += 2 * min(DEEPSPEED_BUCKET, trained) * size
        if sharers > 1:  # Modules are gathered one by one, and the next is prefetched.
            buffers += max(shape.embedding, largest_layer) * size * (3 if work.full else 2)
    else:
        held = trained / (sharers if work.full else 1)
        weights += 0 if work.full else trained * FLOAT32
        gradients, optimizer = held * FLOAT32, held * ADAM_MOMENTS
        if parallel.engine == "ddp" and world > 1 and work.micro_batches > 1:
            buffers += gradients  # DDP's buckets stand beside them until the last micro-batch.
        if sharers > 1:
            # The root's weights, a layer in use, the next, and the buffer that it arrives in.
            packed = base / shape.parameters if nf4 else size
            buffers += shape.outside_layers * size + 3 * largest_layer * packed
            buffers += (shape.outside_layers + largest_layer) * (size + FLOAT32) * work.full
            buffers += 0 if work.full else 2 * gradients  # Joined, to be exchanged at once.
        elif (
            work.full and size < FLOAT32
        ):  # Backward keeps the half-precision casts of the weights.
            buffers += (largest_layer if work.recompute else shape.parameters) * size

    # A tensor as read, and as fused; and what waits to be written.
    host = 2 * largest_tensor * stored + min(
        trained * FLOAT32, 2**31 if work.full else float("inf")
    )
    if parallel.offload_optimizer:
        host += (optimizer + gradients) * (parallel.offload_optimizer == "cpu")
        optimizer, gradients = 0, gradients if parallel.zero == 1 else 0
    if parallel.offload_parameters:
        host, weights = host + weights * (parallel.offload_parameters == "cpu"), 0

    logits = min(work.tokens * shape.vocabulary, LOGITS_PER_CHUNK) * (size + 2 * FLOAT32)
    if work.full or shape.saved_parameters >= shape.embedding:
        logits += shape.embedding * (FLOAT32 + size)  # The head's gradient, summed over the chunks.
    activations = _activations(work, list(shape.layers), 1)
    return Memory(weights, gradients, optimizer, activations, logits, buffers, host)


def _megatron(work: Workload, rank: int) -> Memory:
    shape, layout, size = work.shape, work.layout, work.itemsize
    layers, letters = work.stage(rank)
    matrices = [matrix for layer in layers for matrix in layer.matrices]
    tables = ("E" in letters or "m" in letters) + ("L" in letters)
    tables = min(tables, 1) if shape.tied else tables
    dense = (
        sum(m.parameters for m in matrices if not m.routed) + tables * shape.embedding
    ) / layout.tp
    dense += sum(layer.other_parameters for layer in layers)
    routed = sum(layer.expert_parameters for layer in layers) / (layout.ep * layout.etp)
    weights = (dense + routed) * size
    if not work.full:
        dense = sum(work.adapter_parameters(m) for m in matrices if not m.routed)
        routed = sum(work.adapter_parameters(m) for m in matrices if m.routed) / layout.ep
        weights += (dense + routed) * size
    # The distributed optimizer shares each parameter's state over the ranks that hold it.
    owned = dense / (layout.dense_dp * layout.cp) + routed / layout.expert_dp
    optimizer = owned * (ADAM_MOMENTS + (FLOAT32 if size < FLOAT32 else 0))

    # Until its first backward, a stage holds a micro-batch for each stage from it to the last.
    if layout.interleave == 1:
        waiting: float = layout.pp - rank
    else:
        waiting = layout.pp + (layout.pp - 2 * rank - 1) / layout.interleave
    activations = _activations(work, layers, min(waiting, work.micro_batches)) / layout.tp
    heads = letters.count("L") + letters.count("m")
    logits = heads * work.tokens * shape.vocabulary / layout.tp * (size + 2 * FLOAT32)
    exchange = (
        2 * work.tokens / layout.tp * size * (shape.top_k * shape.hidden + shape.residual_width)
    )
    host = 2 * max(layer.parameters for layer in shape.layers) * size / layout.ep
    host += min(work.trained_parameters * FLOAT32, 2**31 if work.full else float("inf"))
    return Memory(
        weights, (dense + routed) * FLOAT32, optimizer, activations, logits, exchange, host
    )


def _activations(work: Workload, layers: list[Layer], micro_batches: float) -> float:
    per_layer = [saved_per_token(work, layer) for layer in layers] or [0]
    if work.recompute:  # Each layer's input; and one layer's own, with their gradients.
        kept = micro_batches * len(layers) * work.shape.residual_width * work.itemsize
        return work.tokens * (kept + 2 * max(per_layer))
    return work.tokens * (micro_batches * sum(per_layer) + max(per_layer))


def saved_per_token(work: Workload, layer: Layer) -> float:
    """The bytes that one layer keeps for backward."""
    shape, size = work.shape, work.itemsize
    # Fused norms, ours or Transformer Engine's, keep their input; others keep it in float32.
    saved: float = (
        layer.norm_width
        * (size if work.megatron or shape.fused_norms else FLOAT32)
        * shape.residual_width
        / shape.hidden
    )
    for matrix in layer.matrices:
        visits = shape.top_k / shape.experts * matrix.copies if matrix.routed else 1
        # A product that leads back to the hidden state is only added to it, or first weighted if
        # it is an expert's. Any other is kept: by attention, or by the activation function.
        closes = matrix.name.endswith(("o_proj", "out_proj", "down_proj"))
        elements = matrix.inputs + matrix.outputs * matrix.routed if closes else matrix.outputs
        if work.full or matrix.adapted:
            elements += 0 if closes and matrix.attention else matrix.inputs
        saved += visits * elements * size
    if not (shape.fused_attention or work.megatron):
        # Scores before the cap, after it, and as weights; the last also in the compute dtype.
        saved += shape.heads * work.length * (3 * FLOAT32 + size)
    return saved
