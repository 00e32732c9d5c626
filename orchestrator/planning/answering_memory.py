"""What a rank holds while it answers, from the model's shapes: weights, caches and one pass."""

from dataclasses import dataclass
from functools import cached_property

from orchestrator.config.schema import Config
from orchestrator.planning.answering_mixers import Mixer
from orchestrator.planning.hardware import FLOAT32, Hardware
from orchestrator.planning.memory import NF4_BYTES, NF4_SCALE_BYTES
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
class Share:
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


class AnsweringMemory:
    def __init__(self, config: Config, shape: ModelShape, hardware: Hardware) -> None:
        self._config, self.shape, self._on_gpu = config, shape, hardware.on_gpu
        self._text, self._size = shape.text_config, hardware.itemsize(config.model.dtype)
        kinds = layer_kinds(self._text)
        self._kinds = kinds if len(kinds) == len(shape.layers) else kinds[:1] * len(shape.layers)

    def shares(self, stages: tuple[int, ...], load: Load, *, offloaded: bool) -> list[Share]:
        """`stages` is the number of layers on each rank of a copy."""
        shape, shares, first = self.shape, [], 0
        caches, passes = self._caches(load), self._passes(load)
        # The stock logits, their float32 copy, and the scores of the step before.
        logits = load.rows * shape.vocabulary * (self._size + 2 * FLOAT32)
        for count in stages:
            own, first = slice(first, first + count), first + count
            last = first == len(shape.layers)
            base = max(self._bases[own]) if offloaded else sum(self._bases[own])
            weights = base + sum(self._adapters[own]) + self._outside + last * self._head
            cast = last * self._trains_head * shape.embedding * self._size
            working = max(*passes[own], logits + cast)
            shares.append(Share(weights, sum(caches[own]), working, max(self._loading[own])))
        return shares

    def layer_costs(self, load: Load, *, offloaded: bool) -> list[float]:
        """What each layer adds to its rank. The head goes with the last."""
        parts = zip(self._bases, self._adapters, self._caches(load), strict=True)
        costs = [base * (not offloaded) + adapter + cache for base, adapter, cache in parts]
        return [*costs[:-1], costs[-1] + self._head]

    @cached_property
    def _bases(self) -> list[float]:
        packed = [sum(self._quantized(layer)) for layer in self.shape.layers]
        return [
            (layer.parameters - nf4) * self._size + nf4 * (NF4_BYTES + NF4_SCALE_BYTES)
            for layer, nf4 in zip(self.shape.layers, packed, strict=True)
        ]

    @cached_property
    def _adapters(self) -> list[float]:
        return [sum(self._factors(layer)) * FLOAT32 for layer in self.shape.layers]

    @cached_property
    def _loading(self) -> list[float]:
        """Experts are fused on the device, and a matrix is whole there before it is quantized."""
        fused = [[m.parameters for m in x.matrices if m.copies > 1] for x in self.shape.layers]
        return [
            max([0, *experts, *self._quantized(layer)]) * self._size
            for layer, experts in zip(self.shape.layers, fused, strict=True)
        ]

    @cached_property
    def _trains_head(self) -> bool:
        lora = self._config.lora
        return lora is not None and any(name.endswith("lm_head") for name in lora.modules_to_save)

    @cached_property
    def _head(self) -> float:
        copies = self._size * (not self.shape.tied) + FLOAT32 * self._trains_head
        return self.shape.embedding * copies

    @cached_property
    def _outside(self) -> float:
        """What every rank holds: the embeddings, above all."""
        shape = self.shape
        return shape.outside_layers * self._size + shape.saved_parameters * FLOAT32 - self._head

    def _quantized(self, layer: Layer) -> list[int]:
        plain = (m.parameters for m in layer.matrices if m.copies == 1)
        return list(plain) if self._config.model.quantize else []

    def _factors(self, layer: Layer) -> list[int]:
        rank = self._config.lora.rank if self._config.lora else 0
        return [rank * m.copies * (m.inputs + m.outputs) for m in layer.matrices if m.adapted]

    @cached_property
    def _alike(self) -> list[int]:
        """For each layer, the first that has its kind and size."""
        marks = [(k, x.parameters) for k, x in zip(self._kinds, self.shape.layers, strict=True)]
        return [marks.index(mark) for mark in marks]

    @cached_property
    def _mixers(self) -> dict[int, Mixer]:
        own = self._text.per_layer_config
        return {
            index: Mixer(self._kinds[index], own[min(index, len(own) - 1)], self.shape, self._size)
            for index in set(self._alike)
        }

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
        if not takes_chunks(self._text, load.length):
            return load.prompt
        return min(load.prompt, chunk_width(load.prefill_tokens, load.rows))

    def _pass(self, index: int, rows: int, width: int, length: int) -> float:
        shape, size, layer, tokens = self.shape, self._size, self.shape.layers[index], rows * width
        # The embeddings, the layer's input, the sum after attention, and that normed.
        streams = tokens * 2 * (shape.hidden + shape.residual_width) * size
        mask = tokens * length * (1 if shape.fused_attention else size)
        mixing = rows * self._mixers[index].working(width, length)
        unpacked = max(self._quantized(layer), default=0) * size
        cast = max(self._factors(layer), default=0) * size
        return streams + mask + unpacked + cast + max(mixing, self._mlp(layer, rows, width))

    def _mlp(self, layer: Layer, rows: int, width: int) -> float:
        shape, size = self.shape, self._size
        dense = [m.outputs for m in layer.matrices if not (m.routed or m.attention)]
        # PEFT's own forward, which quantized layers keep, makes two more of the output.
        copies = 5 if self._quantized(layer) else 3
        most: float = rows * width * copies * max(dense, default=0) * size
        if routed := [m for m in layer.matrices if m.routed]:
            inner = min(m.inputs for m in routed)
            visits = rows * width * shape.top_k
            most = max(most, visits * (2 * shape.hidden * (size + FLOAT32) + 2 * inner * size))
            if width == 1 and self._on_gpu:  # Decoding copies an expert's weights for each visit.
                most += visits * sum(m.inputs * m.outputs for m in routed if m.copies > 1) * size
        return most
