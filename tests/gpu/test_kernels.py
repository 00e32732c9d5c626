"""The packed step on CUDA's own kernels."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from tests.trainers.kernels.test_fused_layers import check_norm
from trainers.batching.batches import Batch
from trainers.batching.tokens import TokenSequence
from trainers.job import LoraSpec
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_fused_norm_equals_transformers(dtype):
    check_norm("cuda", dtype)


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
