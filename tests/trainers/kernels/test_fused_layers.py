"""Our norm against transformers' own, and which layers get it."""

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.mamba2.modeling_mamba2 import MambaRMSNormGated
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from tests.support.tiny import ARCHITECTURES, SIZES
from trainers.kernels.fused_layers import fused_layers, is_llama_norm


def check_norm(device, dtype):
    torch.manual_seed(0)
    norm, other = (LlamaRMSNorm(24, eps=0.3).to(device, dtype) for _ in range(2))
    norm.weight.data.normal_()
    states, upstream = torch.randn(2, 2, 5, 3, 24, device=device, dtype=dtype)
    inputs = [states.requires_grad_(), norm.weight]
    expected = norm(states)
    with fused_layers(norm):
        found, untouched = norm(states), other(states)
    kinds = [type(each.grad_fn) for each in (found, expected, untouched, norm(states))]
    assert kinds[0] is not kinds[1] is kinds[2] is kinds[3]
    for ours, theirs in zip(
        (found, *torch.autograd.grad(found, inputs, upstream)),
        (expected, *torch.autograd.grad(expected, inputs, upstream)),
        strict=True,
    ):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() / theirs.norm() < 4 * torch.finfo(ours.dtype).eps


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_values_and_gradients_equal_transformers(dtype):
    check_norm("cpu", dtype)


@pytest.mark.parametrize(
    ("kind", "norms"), [("llama", 5), ("qwen3", 9), ("gemma2", 0), ("qwen3_5_text", 0), ("gpt2", 0)]
)
def test_norms_are_recognised_without_their_weights(kind, norms):
    with torch.device("meta"):
        config = AutoConfig.for_model(kind, **(SIZES | ARCHITECTURES[kind]))
        assert sum(map(is_llama_norm, AutoModelForCausalLM.from_config(config).modules())) == norms


class Reworded(LlamaRMSNorm):
    def forward(self, x):
        square = x.float().square().mean(-1, keepdim=True)
        return (x.float() * (square + self.variance_epsilon).rsqrt()).type_as(x) * self.weight


class Clipped(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-100, 100))


class Grouped(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x.unflatten(-1, (-1, 32))).flatten(-2)


def test_a_norm_is_judged_by_its_values_and_not_by_its_code():
    state = torch.get_rng_state()
    assert is_llama_norm(Reworded(64))
    # Olmo 2's differs only in where it rounds, and the gated one only when it is given a gate.
    unlike = (Clipped, Grouped, Olmo2RMSNorm, MambaRMSNormGated, CohereLayerNorm, nn.LayerNorm)
    assert [kind for kind in unlike if is_llama_norm(kind(64))] == []
    assert torch.equal(torch.get_rng_state(), state)
