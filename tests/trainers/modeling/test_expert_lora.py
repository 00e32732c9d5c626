"""Factored LoRA on experts, through transformers' interface, against stock PEFT's."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM, Qwen3MoeForCausalLM

from trainers.modeling.expert_lora import use_factored_forward

TOKENS = torch.arange(3, 331, 17)[None]


def adapted(base, targets):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    return get_peft_model(base, config).get_base_model()


def loss_and_gradients(model):
    loss = model(TOKENS, labels=TOKENS).loss
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gpt_oss", ["experts.gate_up_proj", "experts.down_proj"]),  # With a gate of its own.
        ("qwen3_moe", ["layers.1.mlp.experts.down_proj"]),
    ],
)
def test_it_equals_peft_without_a_sum_of_weights_and_can_be_undone(tiny_model, kind, targets):
    stock = adapted(AutoModelForCausalLM.from_pretrained(tiny_model(kind)), targets)
    model, summed = copy.deepcopy(stock), []
    experts = model.model.layers[1].mlp.experts.get_base_layer()
    experts.register_forward_pre_hook(
        lambda *_: summed.append(parametrize.is_parametrized(experts))
    )
    with use_factored_forward(model, "default"):
        torch.testing.assert_close(loss_and_gradients(model), loss_and_gradients(stock))
    assert summed == [False]
    assert model.get_experts_implementation() == stock.get_experts_implementation()


class OwnCode(Qwen3MoeForCausalLM):
    def set_experts_implementation(self, experts_implementation):
        """As transformers' does for a class whose source file declares no experts."""


def test_a_model_that_ignores_the_choice_of_experts_keeps_its_adapter(tiny_model):
    model = adapted(OwnCode.from_pretrained(tiny_model("qwen3_moe")), ["experts.down_proj"])
    expected = loss_and_gradients(model)
    with use_factored_forward(model, "default"):
        torch.testing.assert_close(loss_and_gradients(model), expected)
