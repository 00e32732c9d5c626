"""Which code runs linear attention, with and without its GPU kernels' packages."""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from tests.support.engines import random_batch
from trainers.batching.batches import Batch
from trainers.batching.tokens import TokenSequence
from trainers.distributed.ranks import Ranks
from trainers.engines.passes import _warn_of_missing_kernels
from trainers.job import ModelSpec
from trainers.kernels.linear_attention import missing_kernels
from trainers.modeling.forward import StepMode, scoring
from trainers.modeling.loading import load_model

CPU = torch.device("cpu")
# In the model's source: the name in its package, and that package.
FUNCTIONS = {
    "causal_conv1d_fn": ("causal_conv1d_fn", "causal_conv1d"),
    "causal_conv1d_update": ("causal_conv1d_update", "causal_conv1d"),
    "torch_chunk_gated_delta_rule": ("chunk_gated_delta_rule", "fla"),
    "torch_recurrent_gated_delta_rule": ("fused_recurrent_gated_delta_rule", "fla"),
}
# Taken before any model is loaded, which would replace them where the packages are installed.
TORCH_CODE = {name: getattr(qwen, name).__wrapped__ for name in FUNCTIONS}


@pytest.fixture
def install(monkeypatch):
    """Has transformers choose again among these packages, as it does when it is imported."""

    def choose(**packages):
        for package in ("fla", "causal_conv1d"):
            monkeypatch.setitem(sys.modules, package, packages.get(package))
        for name, (theirs, package) in FUNCTIONS.items():
            chosen = use_kernel_func_from_hub_with_fallback(theirs, package)(TORCH_CODE[name])
            monkeypatch.setattr(qwen, name, chosen)

    return choose


def packages(calls):
    """Like the real ones, they refuse tensors on the CPU."""

    def convolution(x, weight, bias=None, activation=None):
        assert not x.is_cpu
        calls.append("convolution")
        return x.clone()

    def delta_rule(q, k, v, g, beta):
        assert not q.is_cpu
        calls.append("delta rule")
        return v.clone(), None

    rules = SimpleNamespace(
        chunk_gated_delta_rule=delta_rule, fused_recurrent_gated_delta_rule=delta_rule
    )
    return {
        "fla": SimpleNamespace(ops=SimpleNamespace(gated_delta_rule=rules)),
        "causal_conv1d": SimpleNamespace(
            causal_conv1d_fn=convolution, causal_conv1d_update=convolution
        ),
    }


def load(tiny_model, kind="qwen3_5_text"):
    return load_model(ModelSpec(tiny_model(kind)), torch.float32, CPU)


def loss_and_answer(model):
    batch = random_batch(0, 20, CPU)
    answer = model.generate(batch.input_ids, max_new_tokens=3, do_sample=False).tolist()
    with scoring(model, StepMode(False, True), torch.float32):
        return model(batch).log_probs.sum().item(), answer


def test_installed_kernels_run_on_a_device_and_change_nothing_on_the_cpu(
    tiny_model, install, monkeypatch
):
    install()
    expected = loss_and_answer(load(tiny_model))
    install(**packages(calls := []))
    load(tiny_model)
    model = load(tiny_model)  # A second load finds the first one's choice in place.
    assert loss_and_answer(model) == expected
    assert (calls, missing_kernels(model)) == ([], None)

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with scoring(model, StepMode(False, True), torch.float32):
        model(random_batch(0, 20, CPU))
    assert calls == ["convolution", "delta rule"]


def packages_that_keep_sequences_apart():
    """By the arguments that the real ones take for it. Each insists on what its kernel does."""

    def convolution(x, weight, bias=None, seq_idx=None, activation=None):
        assert x.stride(1) == 1 and seq_idx.dtype == torch.int32 and seq_idx.shape == x[:, 0].shape
        pieces = x.split(seq_idx[0].bincount().tolist(), 2)
        code = TORCH_CODE["causal_conv1d_fn"]
        return torch.cat([code(piece, weight, bias, activation) for piece in pieces], 2)

    def delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
        assert len(q) == 1 and cu_seqlens.dtype == torch.long
        pieces = zip(
            *(t.split(cu_seqlens.diff().tolist(), 1) for t in (q, k, v, g, beta)), strict=True
        )
        code = partial(
            TORCH_CODE["torch_chunk_gated_delta_rule"],
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )
        return torch.cat([code(*piece)[0] for piece in pieces], 1), None

    found = packages([])
    found["causal_conv1d"].causal_conv1d_fn = convolution
    found["fla"].ops.gated_delta_rule.chunk_gated_delta_rule = delta_rule
    return found


@pytest.mark.parametrize("kernels", [False, True])
def test_packed_rows_give_what_each_gives_alone(tiny_model, install, monkeypatch, kernels):
    install(**packages_that_keep_sequences_apart() if kernels else {})
    model = load(tiny_model)
    rows = [TokenSequence(np.arange(n) * n % 300, np.arange(n) > 0) for n in (5, 70, 2, 64, 131)]
    with scoring(model, StepMode(False, True), torch.float32):
        expected = torch.cat([model(Batch([row], CPU, packed=False)).log_probs for row in rows])
    if kernels:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with scoring(model, StepMode(True, True), torch.float32):
        found = model(Batch(rows, CPU, packed=True), 2).log_probs
    torch.testing.assert_close(found, expected.repeat(2))


def warnings_for(model):
    notices = []
    _warn_of_missing_kernels(
        SimpleNamespace(model=model, ranks=Ranks(0, 1, 1, CPU)), notices.append
    )
    return [notice.text for notice in notices if notice.warning]


def test_a_missing_package_is_named_with_its_remedy(tiny_model, install):
    install(fla=packages([])["fla"])
    (warning,) = warnings_for(load(tiny_model))
    assert "slower and takes more memory: causal-conv1d is not installed. " in warning
    assert warning.endswith("'.[linear-attention]'")
    assert warnings_for(load(tiny_model, "llama")) == []


def test_a_package_that_fails_to_load_says_why(tiny_model, install, tmp_path, monkeypatch):
    install(causal_conv1d=packages([])["causal_conv1d"])
    (tmp_path / "fla.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["fla"]
    (warning,) = warnings_for(load(tiny_model))
    assert "flash-linear-attention fails to load (undefined symbol)" in warning
