"""What a rank holds while it answers, from the model's shapes: weights, caches and one pass."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from orchestrator.config.schema import Config
from orchestrator.planning.estimates.weights import (
    linear_unpacking_bytes,
    nf4_scale_bytes,
    packed_expert_bytes,
    packed_linear_bytes,
    packed_sizes,
    saved_bytes,
    unpacking_bytes,
)
from orchestrator.planning.generation.mixers import Mixer
from orchestrator.planning.hardware import FLOAT32, Hardware
from orchestrator.planning.shape import Layer, ModelShape
from trainers.generation.decoding_rules import chunk_width, layer_kinds, takes_chunks


@dataclass(frozen=True)
class Load:
    """One batch."""

    rows: int
    prompt: int
    new_tokens: int
    prefill_tokens: int
    shared_prefix: int = 0
    """Tokens that begin every prompt. Their cache is kept beside the batch's."""

    @property
    def length(self) -> int:
        return self.prompt + self.new_tokens


@dataclass(frozen=True)
class StageMemory:
    """Of one rank, in bytes."""

    weights: float
    """With the adapter's."""
    cache: float
    working: float
    """The largest pass, logits included."""
    loading: float
    """Beside the weights, before there is any cache."""

    @property
    def total(self) -> float:
        return self.weights + max(self.cache + self.working, self.loading)


@dataclass(frozen=True)
class _LayerMemory:
    """In bytes. None of it depends on the batch."""

    base: float
    adapter: float
    loading: float
    """Experts are fused on the device, and a matrix is whole there before it is quantized."""
    casts: float
    """A pass unpacks one quantized weight at a time, and casts one adapter."""

    @classmethod
    def of(cls, layer: Layer, config: Config, shape: ModelShape, size: int) -> "_LayerMemory":
        packed, linears = packed_expert_bytes(config, shape), packed_linear_bytes(config, shape)
        nf4 = packed_sizes(bool(config.model.quantize), layer.matrices)
        rank = config.lora.rank if config.lora else 0
        adapters = [matrix.adapter_parameters(rank) for matrix in layer.matrices]
        fused = [matrix.parameters for matrix in layer.matrices if matrix.copies > 1]
        base = layer.parameters * size - saved_bytes(linears, layer.matrices, size)
        base += nf4_scale_bytes(config, layer.matrices)
        unpacked = linear_unpacking_bytes(config, linears, layer.matrices, size)
        if packed and fused:  # They are read one expert at a time.
            base -= sum(fused) * (size - packed)
            unpacked, fused = max(unpacked, unpacking_bytes(config, max(fused), size)), []
        casts = unpacked + max(adapters, default=0) * size
        return cls(base, sum(adapters) * FLOAT32, max([0, *fused, *nf4]) * size, casts)


class GenerationMemory:
    def __init__(self, config: Config, shape: ModelShape, hardware: Hardware) -> None:
        self._config, self._shape, self._on_gpu = config, shape, hardware.on_gpu
        self._size = size = hardware.itemsize(config.model.dtype)
        self._packed = packed_expert_bytes(config, shape)
        self._layers = [_LayerMemory.of(layer, config, shape, size) for layer in shape.layers]

        saved = config.lora.modules_to_save if config.lora else ()
        self._trains_head = any(name.endswith("lm_head") for name in saved)
        self._head = shape.embedding * (size * (not shape.tied) + FLOAT32 * self._trains_head)
        # What every rank holds: the embeddings, above all.
        self._outside = shape.outside_layers * size + shape.saved_parameters * FLOAT32 - self._head

        kinds, own = layer_kinds(shape.text_config), shape.text_config.per_layer_config
        self._kinds = kinds if len(kinds) == len(shape.layers) else kinds[:1] * len(shape.layers)
        # For each layer, the first that has its kind and size. Only those are worked out.
        marks = [(k, x.parameters) for k, x in zip(self._kinds, shape.layers, strict=True)]
        self._alike = [marks.index(mark) for mark in marks]
        self._mixers = {
            index: Mixer(self._kinds[index], own[min(index, len(own) - 1)], shape, size)
            for index in set(self._alike)
        }

    def shares(self, stages: tuple[int, ...], load: Load, *, offloaded: bool) -> list[StageMemory]:
        """`stages` is the number of layers on each rank of a copy."""
        shape, shares = self._shape, []
        caches, passes = self._caches(load), self._passes(load)
        # The stock logits, their float32 copy, and the scores of the step before.
        logits = load.rows * shape.vocabulary * (self._size + 2 * FLOAT32)
        for first, end in pairwise([0, *accumulate(stages)]):
            layers, last = self._layers[first:end], end == len(shape.layers)
            base = max(x.base for x in layers) if offloaded else sum(x.base for x in layers)
            weights = base + sum(x.adapter for x in layers) + self._outside + last * self._head
            cast = last * self._trains_head * shape.embedding * self._size
            working = max(*passes[first:end], logits + cast)
            loading = max(x.loading for x in layers)
            shares.append(StageMemory(weights, sum(caches[first:end]), working, loading))
        return shares

    def layer_costs(self, load: Load, *, offloaded: bool) -> list[float]:
        """What each layer adds to its rank. The head goes with the last."""
        parts = zip(self._layers, self._caches(load), strict=True)
        costs = [layer.base * (not offloaded) + layer.adapter + cache for layer, cache in parts]
        return [*costs[:-1], costs[-1] + self._head]

    def _caches(self, load: Load) -> list[float]:
        prefix = load.shared_prefix * (set(self._kinds) == {"full_attention"})
        width = self._width(load)
        sizes = {
            index: load.rows * mixer.cache(width, load.length)
            + mixer.cache(1, prefix) * bool(prefix)
            for index, mixer in self._mixers.items()
        }
        return [sizes[index] for index in self._alike]

    def _passes(self, load: Load) -> list[float]:
        """The prompt's last chunk, or the last new token."""
        steps = ((self._width(load), load.prompt), (1, load.length))
        sizes = {
            index: max(self._pass(index, load.rows, width, length) for width, length in steps)
            for index in self._mixers
        }
        return [sizes[index] for index in self._alike]

    def _width(self, load: Load) -> int:
        if not takes_chunks(self._shape.text_config, load.length):
            return load.prompt
        return min(load.prompt, chunk_width(load.prefill_tokens, load.rows))

    def _pass(self, index: int, rows: int, width: int, length: int) -> float:
        shape, size, tokens = self._shape, self._size, rows * width
        # The embeddings, the layer's input, the sum after attention, and that normed.
        streams = tokens * 2 * (shape.hidden + shape.residual_width) * size
        mask = tokens * length * (1 if shape.fused_attention else size)
        mixing = rows * self._mixers[index].working(width, length)
        mlp = self._mlp(shape.layers[index], rows, width)
        return streams + mask + self._layers[index].casts + max(mixing, mlp)

    def _mlp(self, layer: Layer, rows: int, width: int) -> float:
        shape, size = self._shape, self._size
        widest = max((matrix.outputs for matrix in layer.mlp), default=0)
        # bitsandbytes makes its output apart from the adapter's.
        copies = 3 + bool(self._config.model.quantize)
        most: float = rows * width * copies * widest * size
        if routed := layer.experts:
            inner = min(m.inputs for m in routed)
            visits = rows * width * shape.top_k
            most = max(most, visits * (2 * shape.hidden * (size + FLOAT32) + 2 * inner * size))
            # transformers' decoding copies an expert's weights for each visit.
            if width == 1 and self._on_gpu and not self._packed:
                most += visits * sum(m.inputs * m.outputs for m in routed if m.copies > 1) * size
        return most
