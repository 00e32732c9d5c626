"""Our norm, rotary embedding and products, against transformers' and torch's own."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama as llama

from trainers.kernels.fused_layers import fused_layers, is_llama_norm
from trainers.kernels.matmul import HAS_MKL_AND_ONEDNN


def with_gradients(outputs, inputs):
    torch.manual_seed(1)
    upstream = [torch.randn(output.shape).to(output) for output in outputs]
    return *outputs, *torch.autograd.grad(outputs, inputs, upstream)


def assert_fused_as_plain(module, compute, inputs):
    expected = with_gradients(compute(), inputs)
    with fused_layers(module):
        found = with_gradients(compute(), inputs)
    assert type(found[0].grad_fn) is not type(expected[0].grad_fn)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() / theirs.norm() < 4 * torch.finfo(ours.dtype).eps
    assert type(compute()[0].grad_fn) is type(expected[0].grad_fn)


def check_norm(device, dtype):
    torch.manual_seed(0)
    norm = llama.LlamaRMSNorm(24, eps=0.3).to(device, dtype)
    norm.weight.data.normal_()
    states = torch.randn(2, 5, 3, 24, device=device, dtype=dtype, requires_grad=True)
    assert_fused_as_plain(norm, lambda: [norm(states)], [states, norm.weight])


def check_rotation(device, dtype):
    torch.manual_seed(0)
    heads = [torch.randn(2, n, 7, 8, device=device, dtype=dtype).requires_grad_() for n in (4, 2)]
    cos, sin = torch.randn(2, 2, 7, 8, device=device, dtype=dtype)
    assert_fused_as_plain(
        llama.LlamaRMSNorm(1), lambda: llama.apply_rotary_pos_emb(*heads, cos, sin), heads
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("check", [check_norm, check_rotation])
def test_values_and_gradients_equal_transformers(check, dtype):
    check("cpu", dtype)


@pytest.mark.parametrize(
    ("kind", "norms"), [("llama", 5), ("qwen3", 9), ("gemma2", 0), ("qwen3_5_text", 0), ("gpt2", 0)]
)
def test_only_norms_with_llamas_code_are_replaced(tiny_model, kind, norms):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(kind))
    assert sum(map(is_llama_norm, model.modules())) == norms


def test_trained_angles_keep_their_gradient():
    heads, angles = torch.ones(1, 2, 3, 4), torch.ones(1, 3, 4, requires_grad=True)
    with fused_layers(llama.LlamaRMSNorm(1)):
        llama.apply_rotary_pos_emb(heads, heads, angles.cos(), angles.sin())[0].sum().backward()
    assert angles.grad.all()


def test_a_model_that_rotates_neighbours_keeps_its_own_code():
    own = modeling_cohere.apply_rotary_pos_emb
    with fused_layers(modeling_cohere.CohereLayerNorm(4)):
        assert modeling_cohere.apply_rotary_pos_emb is own


@pytest.mark.skipif(not HAS_MKL_AND_ONEDNN, reason="this torch lacks MKL or oneDNN")
def test_products_of_ever_new_lengths_do_not_fill_the_memory():
    script = """
import psutil, torch
from trainers.kernels.matmul import product
weight, sizes = torch.ones(256, 256), []
for rows in range(800, 100, -1):
    product(torch.ones(rows, 256), weight)
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[-1] - sizes[200])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 40 * 2**20
