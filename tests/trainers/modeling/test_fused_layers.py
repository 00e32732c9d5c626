"""The fused layers against transformers' and PEFT's own, and which modules get them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.mamba2.modeling_mamba2 import MambaRMSNormGated
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.support.tiny import ARCHITECTURES, SIZES
from trainers.job import LoraSpec
from trainers.modeling.adapter import Adapter
from trainers.modeling.fused_layers import fused_layers
from trainers.modeling.module_map import map_modules
from trainers.modeling.recognition import block_of, mlp_activation, norm_of, rotates_halves

KINDS = {**ARCHITECTURES, "phi3": {"pad_token_id": 0}, "granite": {"residual_multiplier": 0.3}}
CPU = torch.device("cpu")


def model_of(kind, **sizes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **SIZES | KINDS[kind] | sizes)
    )


def stirred(parameters):
    """Norms begin as ones or zeros, and an adapter as no change, which would hide faults."""
    torch.manual_seed(1)
    for parameter in parameters:
        parameter.data += 0.05 * torch.randn(parameter.shape).to(parameter)


def loss_and_gradients(model, tokens):
    torch.manual_seed(2)
    loss = model.train()(input_ids=tokens, labels=tokens, use_cache=False).loss
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [loss, *torch.autograd.grad(loss, trained)]


def check_against_stock(model, lora, tokens, dtype=torch.float32, tolerance=1e-4):
    """Stock code in float32 is the reference. `lora` is None, or its dropout."""
    stirred(model.parameters())
    stock = copy.deepcopy(model.to(dtype)).float()
    if lora is not None:
        targets = tuple({name.rpartition(".")[2] for name in map_modules(model).linears})
        spec = LoraSpec(4, 8, targets, dropout=lora)
        adapter = Adapter(model.requires_grad_(False), spec, 0, tokens.device, lambda p: p)
        stirred(adapter.parameters.values())
        config = LoraConfig(r=4, lora_alpha=8, lora_dropout=lora, target_modules=targets)
        stock = get_peft_model(stock, config)
        stock.base_model.model.load_state_dict(model.state_dict())
    with fused_layers(model):
        found = loss_and_gradients(model, tokens)
    for ours, theirs in zip(found, loss_and_gradients(stock, tokens), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("lora", [None, 0.0, 0.3], ids=["full", "lora", "dropout"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "qwen3_5_text", "phi3", "granite"])
def test_the_loss_and_every_gradient_equal_stock_code(kind, lora):
    model = model_of(kind, **{"attention_bias": True} if kind == "llama" else {})
    check_against_stock(model, lora, torch.arange(3, 41).view(2, -1))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_trained_experts_and_routers_get_stock_gradients(kind):
    check_against_stock(model_of(kind), None, torch.arange(3, 41).view(2, -1))


@pytest.mark.parametrize(
    ("kind", "norms", "mlps", "blocks"),
    [
        ("llama", 5, 2, 2),
        ("qwen3", 9, 2, 2),
        ("qwen3_moe", 9, 0, 2),
        ("gemma2", 9, 2, 0),
        ("qwen3_5_text", 8, 2, 2),
        ("phi3", 5, 2, 0),
        ("granite", 5, 2, 0),
        ("gpt2", 0, 0, 0),
    ],
)
def test_modules_are_recognised_without_their_weights(kind, norms, mlps, blocks):
    with torch.device("meta"):
        modules = list(model_of(kind).modules())
        found = [
            sum(bool(tell(m)) for m in modules) for tell in (norm_of, mlp_activation, block_of)
        ]
    assert found == [norms, mlps, blocks]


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


class ClippedMlp(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=10)) * self.up_proj(x))


class RarelyDropping(LlamaMLP):
    def forward(self, x):
        return F.dropout(super().forward(x), 1e-7, self.training)


def test_a_module_is_judged_by_its_values_and_not_by_its_code():
    config, exact = (AutoConfig.for_model("llama", **SIZES, hidden_act=a) for a in ("silu", "gelu"))
    mlps = [LlamaMLP(config), LlamaMLP(exact), ClippedMlp(config), RarelyDropping(config).eval()]
    state = torch.get_rng_state()
    assert list(map(mlp_activation, mlps)) == ["silu", None, None, None]
    assert norm_of(Reworded(64))
    unlike = (Clipped, Grouped, MambaRMSNormGated, modeling_cohere.CohereLayerNorm, nn.LayerNorm)
    assert [kind for kind in unlike if norm_of(kind(64))] == []
    assert torch.equal(torch.get_rng_state(), state)
    sources = (modeling_llama, modeling_qwen3_5, modeling_cohere)  # Cohere pairs neighbours.
    found = [[rotates_halves(s.apply_rotary_pos_emb, 8, part) for part in (8, 4)] for s in sources]
    assert found == [[True, False], [True, True], [False, False]]


def test_recompute_leaves_out_a_layers_last_frozen_product():
    model, tokens = model_of("llama").requires_grad_(False), torch.arange(3, 43)[None]
    names = map_modules(model).linears
    repeated = sum(model.get_submodule(n).weight.numel() for n in names if "down" not in n)
    Adapter(model, LoraSpec(1, 1, tuple(names)), 0, CPU, lambda p: p)

    def wide_products():
        counted = {torch.ops.aten.addmm_: lambda _, a, b, **__: a[0] * a[1] * b[1]}
        with fused_layers(model), FlopCounterMode(display=False, custom_mapping=counted) as counter:
            loss_and_gradients(model, tokens)
        return counter.get_flop_counts()["Global"][torch.ops.aten.addmm_]

    kept = wide_products()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    assert wide_products() - kept == tokens.numel() * repeated
