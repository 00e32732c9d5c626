"""Models and adapters as stock transformers and PEFT load them."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

TOKENS = torch.arange(3, 331, 7)[None]


def stock_model(folder, adapter=None, loader=AutoModelForCausalLM):
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


@torch.no_grad()
def logits(folder, adapter=None, loader=AutoModelForCausalLM):
    return stock_model(folder, adapter, loader)(input_ids=TOKENS).logits


def distance(one, other):
    return float((one - other).abs().max())
