"""Tiny random models of real architectures, a tokenizer for them, and data."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["disk", "full", "node", "lost", "queue", "slow", "token", "red", "green", "fault", "pod"]
VOCABULARY = 331  # A prime, so that no number of ranks divides the embeddings.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
ARCHITECTURES = {
    "llama": {},
    "qwen3": {"head_dim": 8, "tie_word_embeddings": True},
    "qwen3_moe": MOE,
    "qwen2_moe": {**MOE, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {**MOE, **HYBRID, "shared_expert_intermediate_size": 16},
    "qwen3_next": {**MOE, **HYBRID, "shared_expert_intermediate_size": 16, "rope_parameters": None},
    "mistral": {"sliding_window": 20},
    "gemma2": {
        "head_dim": 8,
        "sliding_window": 20,
        "final_logit_softcapping": 1.0,
        "attn_logit_softcapping": None,
        "query_pre_attn_scalar": 8,
    },
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2, "logits_scaling": 0.5},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 8,
        "sliding_window": 20,
    },
    "deepseek_v4": {
        **dict.fromkeys(
            ["q_lora_rank", "o_lora_rank", "moe_intermediate_size", "index_head_dim"], 16
        ),
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "o_groups": 2,
        "index_n_heads": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 16,
        "hc_sinkhorn_iters": 3,
        "num_nextn_predict_layers": 0,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
    },
    "gpt2": {"n_inner": 64, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
}


def make_tokenizer(template=CHATML, extra_tokens=()):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<|im_start|>", "<|im_end|>", *extra_tokens],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" ".join(WORDS), "user", "assistant", "\n\n"] * 3, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<pad>", chat_template=template
    )


def make_model(folder, kind, **changes):
    """`qwen3_5` and `qwen3_5_moe` come wrapped in a multimodal model, as published."""
    torch.manual_seed(0)
    if f"{kind}_text" in ARCHITECTURES:
        from transformers import AutoModelForImageTextToText

        text = {**SIZES, **ARCHITECTURES[f"{kind}_text"], **changes}
        config = AutoConfig.for_model(kind, text_config=text, vision_config=VISION)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        config = AutoConfig.for_model(kind, **{**SIZES, **ARCHITECTURES[kind], **changes})
        model = AutoModelForCausalLM.from_config(config)
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek V4's experts for each token, all zero at first.
            table.copy_(torch.rand(len(table), 4).topk(table.shape[1]).indices)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def chat(*contents, **extra):
    roles = ("user", "assistant")
    turns = [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"messages": turns, **extra}


def uneven_rows(count, seed):
    """From 2 words to over 100, with one answer or two."""
    chance = random.Random(seed)

    def text():
        return " ".join(chance.choices(WORDS, k=chance.choice([1, 1, 2, 5, 12, 45])))

    return [chat(*(text() for _ in range(chance.choice([2, 2, 4])))) for _ in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
