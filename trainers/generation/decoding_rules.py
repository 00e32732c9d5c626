"""What a model's config says about how it may be decoded. The planner reads it too, without torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainers.batching.prefixes import LEAST_SHARED, common_length

# They pool fixed groups of cache slots, whatever the attention mask says of them.
COMPRESSED = ("heavily_compressed_attention", "compressed_sparse_attention")
WINDOWED = ("sliding_attention", "chunked_attention")
ATTENTION = ("full_attention", "indexed_attention", *WINDOWED, *COMPRESSED)
# A recurrent layer takes a single token for a decoding step, and would not skip it as padding.
NARROWEST_CHUNK = 8


def layer_kinds(text: Any) -> list[str]:
    """Of a text config, by transformers' names."""
    if kinds := getattr(text, "layer_types", None):
        return list(kinds)
    kind = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    return [kind] * int(text.num_hidden_layers)


def takes_padding(text: Any) -> bool:
    return not set(COMPRESSED) & set(layer_kinds(text))


def rescales_positions(text: Any, length: int) -> bool:
    """Whether a sequence this long changes the rotary frequencies, for all that shares its pass."""
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return bool(length > rope["original_max_position_embeddings"])
    return bool(rope.get("rope_type") == "dynamic" and length > text.max_position_embeddings)


def takes_chunks(text: Any, length: int) -> bool:
    """Whether a prompt may be read in parts. Some recurrent layers start afresh at each."""
    gated_delta = ("linear_attention",) * hasattr(text, "linear_num_value_heads")
    known = text.__module__.startswith("transformers.") and hasattr(text, "num_attention_heads")
    return (
        known
        and set(layer_kinds(text)) <= {*ATTENTION, *gated_delta}
        and not rescales_positions(text, length)
    )


def chunk_width(prefill_tokens: int, rows: int) -> int:
    return max(NARROWEST_CHUNK, prefill_tokens // rows)


def last_cut(text: Any) -> int:
    """The last layer that may begin a rank's share. Layers that read another's cache stay with it."""
    kinds = layer_kinds(text)
    own = len(kinds) - (getattr(text, "num_kv_shared_layers", None) or 0)
    sources = {kind: index for index, kind in enumerate(kinds[:own])}
    return min((sources.get(kind, 0) for kind in kinds[own:]), default=len(kinds) - 1)


def shared_prefix(prompts: Sequence[np.ndarray]) -> int:
    """How many tokens begin every prompt and leave it one more; 0 if too few to compute apart."""
    length = min(min(common_length(prompts[0], p), len(p) - 1) for p in prompts)
    return length if len(prompts) > 1 and length >= LEAST_SHARED else 0
