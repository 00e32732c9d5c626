"""The plain loop with DoRA, LoRA+, NEFTune and the others, each from PEFT, transformers or bitsandbytes."""

from types import SimpleNamespace

import torch
from bitsandbytes.optim import AdamW8bit, GlobalOptimManager
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from transformers import AutoConfig, AutoTokenizer
from transformers.integrations.neftune import activate_neftune

from tests.support import plain
from tests.support.tiny import read_jsonl
from trainers.modeling.neftune import noise_seed


def base_of(config):
    """With its tokenizer."""
    section, options = config.model, {}
    if scaling := section.rope_scaling:
        stock = AutoConfig.from_pretrained(section.path)
        rope = stock.rope_parameters | {"rope_type": scaling.type, "factor": scaling.factor}
        if scaling.type == "yarn":
            rope["original_max_position_embeddings"] = stock.max_position_embeddings
        positions = int(stock.max_position_embeddings * scaling.factor)
        options = {"rope_parameters": rope, "max_position_embeddings": positions}
    model = plain.load_base(section.path, bool(section.quantize), **options)
    tokenizer = AutoTokenizer.from_pretrained(section.path)
    tokenizer.add_tokens(section.special_tokens)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


def _with_adapter(model, tokenizer, config):
    tokens = tokenizer.convert_tokens_to_ids(config.model.special_tokens) or None
    if tokens and not model.config.tie_word_embeddings:
        tokens = {"embed_tokens": tokens, "lm_head": tokens}
    lora = config.lora
    torch.manual_seed(config.seed)
    options = {"use_dora": lora.dora, "trainable_token_indices": tokens}
    return get_peft_model(
        model,
        LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear", **options),
    )


def _optimizer(model, config):
    train = config.train
    kind = AdamW8bit if train.optimizer == "adamw_8bit" else torch.optim.AdamW
    settings = {"lr": train.lr, "eps": train.eps, "weight_decay": 0.0}
    if config.lora and config.lora.plus_ratio != 1:
        return create_loraplus_optimizer(
            model, kind, loraplus_lr_ratio=config.lora.plus_ratio, **settings
        )
    if kind is AdamW8bit:  # As transformers' trainer does.
        GlobalOptimManager.get_instance().register_module_override(
            model.get_input_embeddings(), "weight", {"optim_bits": 32}
        )
    return kind([p for p in model.parameters() if p.requires_grad], **settings)


def curves(config):
    model, tokenizer = base_of(config)
    rows, held = (
        [plain.encode(tokenizer, row) for row in read_jsonl(files[0])]
        for files in (config.data.train, config.data.validation)
    )
    if config.train.on_prompts:
        rows = [(tokens, torch.cat([torch.tensor([-100]), tokens[1:]])) for tokens, _ in rows]
    if config.lora:
        model = _with_adapter(model, tokenizer, config)
    if config.train.neftune_alpha:
        activate_neftune(model, config.train.neftune_alpha)

    def losses(step, order):
        total, counts = 0, [int((rows[index][1] != -100).sum()) for index in order]
        for index, count in zip(order, counts, strict=True):
            torch.manual_seed(noise_seed(config.seed, step, int(index)))
            total += count * plain.mean_loss(model, [rows[index]])
        return (total / sum(counts),) * 2

    settings = SimpleNamespace(**config.train.model_dump(), seed=config.seed)
    return plain.follow(model, _optimizer(model, config), losses, len(rows), held, settings)
