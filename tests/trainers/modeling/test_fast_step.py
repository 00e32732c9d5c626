"""The packed step's parts, and the probe that guards them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.engines import summed_loss
from tests.support.tiny import SIZES, make_model
from trainers.batching.batches import Batch
from trainers.batching.tokens import TokenSequence
from trainers.distributed.ranks import Ranks
from trainers.kernels import log_probs
from trainers.kernels.log_probs import LogitShaping, head_log_probs
from trainers.modeling import attention
from trainers.modeling.forward import StepMode, scoring
from trainers.modeling.probe import choose_mode

CPU = torch.device("cpu")
ALONE = Ranks(0, 1, 1, CPU)


def probe(model, longest=100, dtype=torch.float32):
    return choose_mode(model, dtype, ALONE, np.arange(3, 50), longest)


def sequences(*lengths):
    return [TokenSequence(np.arange(n) * n % 300, np.arange(n) > 0) for n in lengths]


def branching():
    """Runs of 9, 3, 3 and 4 tokens: the second and third continue the first."""
    rows = [np.arange(12), np.r_[:9, 50:53], np.arange(60, 64)]
    return [TokenSequence(row, np.arange(len(row)) > 0) for row in rows]


@pytest.mark.parametrize("shaping", [LogitShaping(), LogitShaping(0.25), LogitShaping(2.0, 1.5)])
@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize(
    "loss",
    [lambda x: -3 * x.sum(), lambda x: x[:4].sum().sin() * x[4:].sum()],
    ids=["sum", "other"],
)
def test_chunked_log_probs_and_gradients_equal_autograd(monkeypatch, shaping, summed, loss):
    """Whether or not the head was told the truth about the loss."""
    monkeypatch.setattr(log_probs, "logits_per_chunk", lambda on_gpu: 4 * 13)
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, requires_grad=True) for shape in [(10, 6), (13, 6), (13,)]]
    targets = torch.randint(13, (10,))
    logits = F.linear(*inputs) * shaping.scale
    logits = torch.tanh(logits / shaping.cap) * shaping.cap if shaping.cap else logits
    expected = -F.cross_entropy(logits, targets, reduction="none")
    found, correct = head_log_probs(*inputs, targets, shaping, torch.float32, summed=summed)
    torch.testing.assert_close((found, correct), (expected, logits.argmax(1) == targets))
    gradients = [torch.autograd.grad(loss(each), inputs) for each in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_capped_attention_equals_transformers_eager(tmp_path):
    folder = make_model(tmp_path, "gemma2", attn_logit_softcapping=0.2)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    rows = sequences(30, 7)
    expected = sum(
        model(ids := torch.tensor(row.input_ids)[None], labels=ids).loss * (len(row) - 1)
        for row in rows
    )
    with scoring(model, StepMode(True, True), torch.float32):
        torch.testing.assert_close(summed_loss(model(Batch(rows, CPU, packed=True))), expected)


@pytest.mark.parametrize("window", [None, 5])
def test_the_varlen_kernel_is_called_as_flash_attention_defines_it(monkeypatch, window):
    """The kernel needs a GPU, so its documented meaning stands in for it."""

    def kernel(
        q, k, v, q_bounds, k_bounds, q_longest, k_longest, *, scale, window_size, enable_gqa
    ):
        assert q_bounds.dtype == k_bounds.dtype == torch.int32
        assert (q_longest, k_longest) == (q_bounds.diff().max(), k_bounds.diff().max())

        def place(bounds):
            """Each token's sequence, and how far it is from that sequence's end."""
            owner = torch.bucketize(tokens := torch.arange(bounds[-1]), bounds, right=True)
            return owner, bounds[owner] - tokens

        (q_owner, q_left), (k_owner, k_left) = place(q_bounds), place(k_bounds)
        behind, (left, right) = k_left - q_left[:, None], window_size
        mask = (q_owner[:, None] == k_owner) & (behind >= -right) & ((behind <= left) | (left < 0))
        heads_first = (t.transpose(0, 1) for t in (q, k, v))
        return F.scaled_dot_product_attention(
            *heads_first, mask, scale=scale, enable_gqa=enable_gqa
        ).transpose(0, 1)

    torch.manual_seed(0)
    tensors = [torch.randn(1, heads, 19, 8, dtype=torch.float64) for heads in (4, 2, 2)]
    options = {
        "packing": Batch(branching(), CPU, packed=True, shared=True),
        "scaling": 0.3,
        "sliding_window": window,
    }
    one_by_one = attention.packed_attention(torch.nn.Identity(), *tensors, None, **options)
    monkeypatch.setattr(attention, "has_varlen", lambda *_: True)
    monkeypatch.setattr(attention, "varlen_attn", kernel)
    torch.testing.assert_close(
        attention.packed_attention(torch.nn.Identity(), *tensors, None, **options), one_by_one
    )


def test_the_real_varlen_kernel_accepts_our_arguments():
    tensors = [
        torch.empty(1, heads, tokens, 8, device="meta", dtype=torch.bfloat16)
        for heads, tokens in [(4, 19), (2, 37), (2, 37)]
    ]
    batch = Batch(branching(), torch.device("meta"), packed=True, shared=True)
    assert attention._varlen(*tensors, batch, 0.3, 5).shape == (1, 19, 4, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_faintest_leak_between_rows_is_found(tiny_model, dtype):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=dtype)
    assert probe(model, dtype=dtype) == (StepMode(True, True, True), None)
    model.model.layers[0].mlp.register_forward_hook(
        lambda _module, _inputs, out: out + 1e-9 * F.pad(out, (0, 0, 1, -1))
    )
    mode, message = probe(model, dtype=dtype)
    assert mode == StepMode(False, True)
    assert "padded" in message


def test_a_model_that_sharing_would_change_is_packed_without_it(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())

    def add_previous_token(_module, _inputs, options, hidden):
        """As a short convolution does, which finds each row's start from the positions."""
        previous = F.pad(hidden, (0, 0, 1, -1))
        return hidden + previous.where(options["position_ids"][..., None] > 0, 0)

    model.model.layers[0].register_forward_hook(add_previous_token, with_kwargs=True)
    mode, message = probe(model)
    assert (mode, "Shared prefixes" in message) == (StepMode(True, True, False), True)


def test_logits_treated_in_an_unknown_way_fall_back_to_the_plain_forward(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    own_forward = model.forward

    def tripled(**inputs):
        outputs = own_forward(**inputs)
        outputs.logits = outputs.logits * 3
        return outputs

    model.forward = tripled
    mode, message = probe(model)
    assert mode == StepMode(False, False)
    assert "all logits" in message
    rows = sequences(9, 4)
    expected = [
        F.cross_entropy(
            model(input_ids=(ids := torch.tensor(row.input_ids))[None]).logits[0, :-1],
            ids[1:],
            reduction="sum",
        )
        for row in rows
    ]
    with scoring(model, mode, torch.float32):
        torch.testing.assert_close(
            summed_loss(model(Batch(rows, CPU, packed=False))), sum(expected)
        )


@pytest.mark.parametrize("key", ["sliding_window", "attention_chunk_size"])
def test_a_window_that_attention_is_not_told_of_matters_only_for_longer_rows(tiny_model, key):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    setattr(model.config, key, 64)
    assert probe(model, longest=64)[0].packed
    assert not probe(model, longest=65)[0].packed


LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8}


@pytest.mark.parametrize(
    ("kind", "sizes", "packed"),
    [
        ("llama4_text", {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 64}, True),
        ("deepseek_v32", {**LATENT, "index_head_dim": 16, "index_n_heads": 2}, False),
    ],
)
def test_a_model_of_an_unusual_build_passes_the_probe(kind, sizes, packed):
    mode, _ = probe(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | sizes)))
    assert (mode.packed, mode.chunked_logits) == (packed, True)
