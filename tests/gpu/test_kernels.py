"""The packed step on CUDA's own kernels."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from tests.trainers.modeling.test_fused_layers import check_against_stock, model_of
from trainers.batching.batches import Batch
from trainers.batching.tokens import TokenSequence
from trainers.job import LoraSpec
from trainers.kernels import compiled
from trainers.kernels.log_probs import LogitShaping, head_log_probs
from trainers.kernels.permutation import Permutation
from trainers.modeling import attention
from trainers.modeling.adapter import Adapter
from trainers.modeling.forward import StepMode, scoring

GPU = torch.device("cuda:0")


def branching_rows(seed):
    """Each row begins with some of an earlier one."""
    chance, rows = np.random.RandomState(seed), [np.arange(3, 300)]
    for _ in range(8):
        earlier = rows[chance.randint(len(rows))]
        own = chance.randint(3, 300, chance.randint(2, 400))
        rows.append(np.r_[earlier[: chance.randint(len(earlier))], own])
    return [TokenSequence(row, np.arange(len(row)) > 0) for row in rows]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("window", "width"), [(None, 64), (None, 128), (100, 128), (None, 256)])
def test_flash_attention_over_a_prefix_tree_equals_each_row_alone(dtype, window, width):
    assert attention.has_varlen(GPU, dtype, width)
    torch.manual_seed(0)
    batch = Batch(branching_rows(width), GPU, packed=True, shared=True)
    assert batch.input_ids.numel() < sum(batch.lengths)
    tensors = [
        torch.randn(1, heads, batch.input_ids.numel(), width, device=GPU, dtype=dtype)
        for heads in (8, 2, 2)
    ]
    exact = [tensor.double().requires_grad_() for tensor in tensors]

    def alone(slots):
        places = torch.arange(len(slots), device=GPU)
        behind = places[:, None] - places
        visible = (behind >= 0) & (behind < (window or len(slots)))
        own = (tensor[:, :, slots] for tensor in exact)
        return F.scaled_dot_product_attention(*own, visible, enable_gqa=True).transpose(1, 2)

    expected = torch.cat([alone(slots) for slots in batch.real_slots.split(batch.lengths)], 1)
    packed, _ = attention.packed_attention(
        torch.nn.Identity(),
        *(tensor.requires_grad_() for tensor in tensors),
        None,
        packing=batch,
        sliding_window=window,
    )
    found, upstream = packed.double()[:, batch.real_slots], torch.randn_like(expected)
    for ours, theirs in zip(
        (found, *torch.autograd.grad(found, tensors, upstream)),
        (expected, *torch.autograd.grad(expected, exact, upstream)),
        strict=True,
    ):
        assert (ours - theirs).norm() / theirs.norm() < 2 * torch.finfo(dtype).eps


@pytest.fixture
def compiling(monkeypatch):
    """Even what is small."""
    torch.compiler.reset()
    monkeypatch.setattr(compiled, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(compiled.Compiled, "_agrees", {})
    yield
    assert compiled.failures == []
    assert compiled.Compiled._agrees


@pytest.mark.parametrize(
    ("kind", "lora", "dtype", "tolerance"),
    [
        ("qwen3", 0.0, torch.bfloat16, 0.06),
        ("gemma2", None, torch.float32, 1e-4),
        ("qwen3_moe", None, torch.float32, 1e-4),
        ("qwen3_5_text", 0.0, torch.float32, 1e-3),
    ],
    ids=str,
)
def test_compiled_layers_equal_stock_code(compiling, kind, lora, dtype, tolerance):
    tokens = torch.arange(3, 283, device=GPU).view(2, -1)
    check_against_stock(model_of(kind).to(GPU), lora, tokens, dtype, tolerance)


def test_the_compiled_loss_and_permutation_equal_autograd(compiling):
    torch.manual_seed(0)
    shapes = [(300, 64), (300, 4), (1001, 64)]
    states, weights, head = inputs = [
        torch.randn(s, device=GPU, requires_grad=True) for s in shapes
    ]
    chosen, targets = (
        torch.randint(9, (300, 4), device=GPU),
        torch.randint(1001, (300,), device=GPU),
    )
    order = Permutation(chosen)
    mixed = order.combine(order.spread(states) * order.experts[:, None], weights, torch.float32)
    shaping = LogitShaping(0.01, 3.0)
    found, _ = head_log_probs(mixed, head, None, targets, shaping, torch.float32, summed=True)
    logits = (states * (chosen * weights).sum(1, keepdim=True)) @ head.T
    expected = -F.cross_entropy(3 * torch.tanh(logits / 300), targets, reduction="none")
    results = [(each, *torch.autograd.grad(each.sum(), inputs)) for each in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "experts"),
    [("llama", ()), ("qwen3_moe", ("experts.gate_up_proj", "experts.down_proj"))],
)
def test_a_micro_batch_never_waits_for_the_device(tiny_model, kind, experts):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(kind), dtype=torch.bfloat16)
    model.to(GPU).requires_grad_(False)
    adapter = Adapter(model, LoraSpec(4, 8, ("q_proj", "o_proj"), experts), 0, GPU, lambda p: p)
    with scoring(model, StepMode(True, True, True), torch.bfloat16):
        try:
            for mode in ("default", "error"):  # The first also tries the kernels.
                torch.cuda.set_sync_debug_mode(mode)
                batch = Batch(branching_rows(0), GPU, packed=True, shared=True)
                model(batch).log_probs.sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in adapter.parameters.values())
