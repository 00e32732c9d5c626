"""The cache of each kind of attention or recurrence, and what a pass through it takes, for one row."""

from dataclasses import dataclass
from typing import Any

from orchestrator.planning.estimates.activations import whole_chunks
from orchestrator.planning.hardware import FLOAT32
from orchestrator.planning.shape import ModelShape
from trainers.generation.decoding_rules import ATTENTION, COMPRESSED, WINDOWED
from trainers.job import DELTA_RULE_CHUNK


@dataclass(frozen=True)
class Mixer:
    """Its sizes are in bytes, for passes of `width` tokens that bring the row to `length`."""

    kind: str
    config: Any
    """The layer's own."""
    shape: ModelShape
    itemsize: int

    def cache(self, width: int, length: int) -> float:
        """A window's cache is a view, which keeps the chunk that it was cut from."""
        config, kind, keys = self.config, self.kind, self._keys(width, length)
        if kind in COMPRESSED:
            # One vector is key and value. What waits to be pooled is a view too.
            overlaps = 2 if kind == "compressed_sparse_attention" else 1
            vector = config.head_dim + config.index_head_dim * (overlaps - 1)
            waiting = min(length, width + config.compress_rates[kind])
            return float(vector * (keys + 2 * overlaps * waiting) * self.itemsize)
        attends = kind in ATTENTION or kind.startswith("hybrid")
        return attends * keys * self._token_bytes + (kind not in ATTENTION) * self._state_bytes

    def working(self, width: int, length: int) -> float:
        if self.kind not in ATTENTION:
            return self._recurrence(width)
        heads, size, keys = self.shape.heads, self.itemsize, self._keys(width, length)
        queries, scores = width * heads * self._head_width / 2, width * keys
        # Under a mask, transformers repeats keys and values for each of the query's heads.
        repeated = keys * heads * self._head_width
        normed = queries * (size + 2 * FLOAT32)
        if self.kind in COMPRESSED:
            return max((queries + repeated + 3 * scores * heads) * size, normed + queries * size)
        scores *= size if self.shape.fused_attention else heads * (size + 2 * FLOAT32)
        return max((3 * queries + repeated) * size + scores, normed)

    def _recurrence(self, width: int) -> float:
        """As transformers computes it without a kernel, in float32."""
        config, states = self.config, 3 * self._state_bytes
        if width == 1 or not hasattr(config, "linear_num_value_heads"):
            return states * width  # A scan keeps the state at every token.
        key, value = config.linear_key_head_dim, config.linear_value_head_dim
        floats = 6 * key + 4 * value + 3 * DELTA_RULE_CHUNK
        head = floats * FLOAT32 + 3 * (key + value) * self.itemsize
        padded = whole_chunks(width, DELTA_RULE_CHUNK)
        return float(states + padded * config.linear_num_value_heads * head)

    def _keys(self, width: int, length: int) -> int:
        config, kind = self.config, self.kind
        if kind not in (*WINDOWED, *COMPRESSED):
            return length
        chunked = kind == "chunked_attention"
        window = config.attention_chunk_size if chunked else config.sliding_window
        pooled = length // config.compress_rates[kind] if kind in COMPRESSED else 0
        return int(min(length, (window or length) + width) + pooled)

    @property
    def _head_width(self) -> int:
        """A head's key and value together."""
        config = self.config
        if getattr(config, "kv_lora_rank", None):
            return int(config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
        return 2 * self.shape.head_dim(config)

    @property
    def _token_bytes(self) -> int:
        config = self.config
        if getattr(config, "kv_lora_rank", None):
            return int(config.kv_lora_rank + config.qk_rope_head_dim) * self.itemsize
        heads = getattr(config, "num_key_value_heads", None) or self.shape.heads
        return int(heads) * self._head_width * self.itemsize

    @property
    def _state_bytes(self) -> int:
        """Of a recurrent layer; a state-space one is taken to be twice as wide as the model."""
        config = self.config
        if hasattr(config, "linear_num_value_heads"):
            heads, key = config.linear_num_value_heads, config.linear_key_head_dim
            return int(heads * key * config.linear_value_head_dim) * FLOAT32
        names = ("mamba_d_state", "ssm_state_size", "state_size")
        depth = max(getattr(config, name, None) or 1 for name in names)
        return 2 * self.shape.hidden * depth * FLOAT32
