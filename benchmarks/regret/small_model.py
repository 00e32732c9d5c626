"""A Llama of a million parameters, pre-trained for a minute, on which a whole grid is cheap."""

import json
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VOCABULARY, WIDTH, LAYERS = 2048, 128, 4
STEPS, ROWS, LENGTH = 600, 16, 96
END = "<|end|>"
TEMPLATE = (
    "{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}" + END + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def small_model(data: Path, folder: Path) -> Path:
    """It learns from the conversations of the preference file, which no task uses."""
    if (folder / "config.json").exists():
        return folder
    pairs = json.loads((data / "dpo_en_demo.json").read_text())
    texts = [
        f"<|user|>{pair['conversations'][-1]['value']}{END}<|assistant|>{pair[side]['value']}{END}"
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    pieces = ByteLevelBPETokenizer()
    special = [END, "<|user|>", "<|assistant|>"]
    pieces.train_from_iterator(texts, VOCABULARY, special_tokens=special, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token=END, chat_template=TEMPLATE
    )
    tokens = torch.tensor(tokenizer("".join(texts))["input_ids"])
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": LAYERS}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=VOCABULARY, num_attention_heads=4, tie_word_embeddings=True, **sizes, **ends
        )
    )
    adam = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 4e-3, STEPS, pct_start=0.1)
    for _ in range(STEPS):
        batch = tokens[torch.randint(len(tokens) - LENGTH, (ROWS, 1)) + torch.arange(LENGTH)]
        model(input_ids=batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.step()
        adam.zero_grad()
        schedule.step()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
