"""Tells which of a model's modules compute what a fused kernel does: by their values, not their names.

Each is tried on a twin with stand-ins for its weights, so it may be sharded or on the meta device.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from trainers.kernels.gating import ACTIVATIONS
from trainers.kernels.rotary import rotate

# A prime, so that a norm that works on groups of channels cannot pass for a plain one.
TRIAL_WIDTH = 31
MIXERS = ("self_attn", "linear_attn")
NORMS = ("input_layernorm", "post_attention_layernorm")
PASSED_ON = ("attention_mask", "position_ids", "position_embeddings", "packing")
UNUSED = {"past_key_values": None, "use_cache": False}


class Norm(NamedTuple):
    epsilon: float
    offset: float
    """What it adds to its weight. Gemma and Qwen3.5 add 1."""
    gated: bool
    """Whether it takes a gate, and multiplies its result by the SiLU of that."""


class Block(NamedTuple):
    """A layer that adds its mixer's output to the stream and then its MLP's, each after a norm."""

    mixer: str
    withheld: frozenset[str]
    """The layer's options that its mixer does not get."""


def norm_of(module: nn.Module) -> Norm | None:
    epsilon = vars(module).get("variance_epsilon", vars(module).get("eps"))
    if not isinstance(epsilon, float) or [n for n, _ in module.named_parameters()] != ["weight"]:
        return None
    states, arguments = _states(), list(inspect.signature(module.forward).parameters.values())
    weight, gates = 2 + states[0, 0].flip(0) * 1e3, [states.flip(2)] * (len(arguments) - 1)
    if any(argument.default is not argument.empty for argument in arguments):
        return None
    half = _tried(module, {"weight": weight.bfloat16()}, *(t.bfloat16() for t in (states, *gates)))
    if half is None or half.dtype != torch.bfloat16:
        return None
    found = _tried(module, {"weight": weight}, states, *gates)
    plain = states * (states.square().mean(2, keepdim=True) + epsilon).rsqrt()
    plain = plain * F.silu(gates[0]) if gates else plain
    offsets = (offset for offset in (0.0, 1.0) if _close(found, plain * (weight + offset)))
    return next((Norm(epsilon, offset, bool(gates)) for offset in offsets), None)


def mlp_activation(module: nn.Module) -> str | None:
    """If it is `down_proj(activation(gate) * up)`, of two projections or of one's halves."""
    names = {
        name for name, child in module.named_children() if any(True for _ in child.parameters())
    }
    states = _states()
    stand_ins: dict[str, Any] = {
        "gate_proj": lambda x: x + 1,
        "up_proj": lambda x: x.flip(2),
        "gate_up_proj": lambda x: torch.cat([x + 1, x.flip(2)], 2),
        "down_proj": lambda x: x.roll(1, 2),
    }
    if names not in ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"}):
        return None
    # Both halves of one projection are twice as much as a trace computes.
    trials = [
        (row, _tried(module, stand_ins, row)) for row in (*states.split(1, 1), states[:, :1] * 3e3)
    ]
    for name, (activation, _) in ACTIVATIONS.items():
        if all(_close(found, (activation(x + 1) * x.flip(2)).roll(1, 2)) for x, found in trials):
            return name
    return None


def gate_activation(experts: Any) -> str | None:
    """If fused experts take `activation(gate) * up` of their first projection's halves."""
    halves = _states()[0, :, 1:] * torch.tensor([[3e3], [1]], device="cpu")
    found = experts._apply_gate(halves)
    plain = {name: f(halves[:, :15]) * halves[:, 15:] for name, (f, _) in ACTIVATIONS.items()}
    return next((name for name, expected in plain.items() if _close(found, expected)), None)


def block_of(layer: nn.Module) -> Block | None:
    children = {name for name, _ in layer.named_children()}
    if len(mixers := children - {*NORMS, "mlp"}) != 1 or len(children) != 4:
        return None
    known = {"hidden_states", *PASSED_ON, *UNUSED, "kwargs"}
    if (mixer := mixers.pop()) not in MIXERS or {
        *inspect.signature(layer.forward).parameters
    } - known:
        return None
    given: dict[str, Any] = {name: object() for name in PASSED_ON}
    received: dict[str, Any] = {}

    def mix(hidden_states: torch.Tensor, **options: Any) -> Any:
        received.update(options)
        return (hidden_states.flip(2), None) if mixer == MIXERS[0] else hidden_states.flip(2)

    stand_ins = {NORMS[0]: torch.sin, NORMS[1]: torch.cos, mixer: mix, "mlp": lambda x: 3 * x}
    found = _tried(layer, stand_ins, states := _states(), **given, **UNUSED)
    stream = states + states.sin().flip(2)
    same = all(
        value is given[name] if name in given else not value for name, value in received.items()
    )
    if not (same and _close(found, stream + 3 * stream.cos())):
        return None
    return Block(mixer, frozenset({*given, *UNUSED} - {*received}))


def rotates_halves(apply: Callable[..., Any], head_width: int, rotated_width: int) -> bool:
    """Whether a model's `apply_rotary_pos_emb` does as `rotate` does, for such a share of a head."""
    width = 6 if rotated_width < head_width else 4
    wave = torch.arange(48, dtype=torch.float32, device="cpu").sin()
    query, key = wave[: 4 * width].view(1, 2, 2, width), wave[-2 * width :].view(1, 1, 2, width)
    inputs = query, key, wave[3:11].view(1, 2, 4), wave[20:28].view(1, 2, 4)
    try:
        return all(map(_close, apply(*inputs), rotate(*inputs)))
    except Exception:  # Whatever cannot take these inputs is another function.
        return False


def _states() -> torch.Tensor:
    """Epsilon shows in the small row, and any clipping in the large one."""
    wave = torch.arange(TRIAL_WIDTH, dtype=torch.float32, device="cpu").sin()
    return torch.stack([wave * 1e-3, wave * 1e3])[None]


def _tried(module: nn.Module, stand_ins: dict[str, Any], *inputs: Any, **options: Any) -> Any:
    """Its output in training. None if it has a forward of its own, or fails, or draws at random."""
    if "forward" in vars(module):
        return None
    twin = object.__new__(type(module))  # FSDP2's classes cannot be copied.
    vars(twin).update(vars(module) | stand_ins, training=True)
    before = torch.get_rng_state()
    try:
        found = twin.forward(*inputs, **options)
    except Exception:  # Whatever cannot take these inputs is another layer.
        found = None
    drew = not torch.equal(before, torch.get_rng_state())
    torch.set_rng_state(before)
    return found if isinstance(found, torch.Tensor) and not drew else None


def _close(found: torch.Tensor | None, expected: torch.Tensor) -> bool:
    if found is None or found.shape != expected.shape:
        return False
    return bool(((found - expected).abs() <= 1e-5 * expected.abs().amax(-1, keepdim=True)).all())
