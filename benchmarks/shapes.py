"""Models of published shapes, with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
LLAMA, DENSE, EXPERTS, LINEAR = "Llama-3.1-8B", "Qwen3-4B", "Qwen3-30B-A3B", "Qwen3.5-4B"
SHAPES = {
    LLAMA: {
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "eos_token_id": 2,
    },
    DENSE: {
        **QWEN3, "model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36,
        "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
    },
    EXPERTS: {
        **QWEN3, "model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768,
        "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    LINEAR: {
        "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 2560, "intermediate_size": 9216,
        "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "tie_word_embeddings": True,
    },
}  # fmt: skip


def config_of(name, layers=None):
    return AutoConfig.for_model(**SHAPES[name] | ({"num_hidden_layers": layers} if layers else {}))


def write_model(name, folder, layers=None):
    """Without a GPU, a tiny one of the same kind."""
    if not (folder / "tokenizer.json").exists():
        if not torch.cuda.is_available():
            return tiny.make_model(folder, SHAPES[name]["model_type"])
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config_of(name, layers), dtype=torch.bfloat16)
        model.save_pretrained(folder, save_original_format=False)
        tiny.make_tokenizer().save_pretrained(folder)
        del model
        torch.cuda.empty_cache()
    return folder
