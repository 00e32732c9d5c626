"""DPO and ORPO as their papers write them: one answer at a time, in stock transformers and PEFT."""

import copy
import random

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, get_scheduler

from tests.support import plain
from tests.support.tiny import read_jsonl, uneven_rows, write_jsonl
from trainers.batching.order import rows_of_step


def write_pairs(path, count):
    """TRL's explicit prompts, some of several turns. The rejected answer is another row's."""
    rows = [row["messages"] for row in uneven_rows(count, count)]
    others = random.Random(0).sample(rows, count)
    pairs = [
        {
            "prompt": own[:-1],
            "chosen": own[-1:],
            "rejected": [{**other[-1], "content": f"the {other[-1]['content']}"}],
        }
        for own, other in zip(rows, others, strict=True)
    ]
    return write_jsonl(path, pairs)


def answer_log_probs(model, tokenizer, row, side):
    tokens, _ = plain.encode(tokenizer, {"messages": row["prompt"] + row[side]})
    count = (plain.encode(tokenizer, {"messages": row[side]})[1] != -100).sum()
    each = -F.cross_entropy(
        model(input_ids=tokens[None]).logits[0, :-1], tokens[1:], reduction="none"
    )
    return each[-count - 1 : -1]  # The last is the line break after the turn.


def plain_curves(config):
    train, base = config.train, plain.load_base(config.model.path, bool(config.model.quantize))
    tokenizer, model = AutoTokenizer.from_pretrained(config.model.path), base
    if config.model.adapter:
        model = PeftModel.from_pretrained(
            base, f"{config.model.adapter}/adapter", is_trainable=True
        )
    elif lora := config.lora:
        torch.manual_seed(config.seed)
        model = get_peft_model(
            base, LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear")
        )
    reference = copy.deepcopy(model).requires_grad_(False)
    rows, held = read_jsonl(config.data.train[0]), read_jsonl(config.data.validation[0])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    adam = torch.optim.AdamW(trained, train.lr, eps=train.eps, weight_decay=0)
    schedule = get_scheduler(train.schedule, adam, int(train.warmup), train.steps)
    curves = {
        name: []
        for name in ("loss", "grad_norm", "lr", "val_loss", "reward_margin", "val_reward_margin")
    }

    def loss_and_margin(row):
        w, l = (answer_log_probs(model, tokenizer, row, side) for side in ("chosen", "rejected"))  # noqa: E741
        if train.objective == "orpo":
            odds_w, odds_l = (p / (1 - p) for p in (w.mean().exp(), l.mean().exp()))
            loss = -w.mean() - train.beta * F.logsigmoid(torch.log(odds_w / odds_l))
            return torch.stack([loss, train.beta * (w.mean() - l.mean())])
        ref_w, ref_l = (
            answer_log_probs(reference, tokenizer, row, side).sum()
            for side in ("chosen", "rejected")
        )
        margin = train.beta * ((w.sum() - ref_w) - (l.sum() - ref_l))
        return torch.stack([-F.logsigmoid(margin), margin])

    def measure(batch, prefix):
        loss, margin = torch.stack(list(map(loss_and_margin, batch))).mean(0)
        curves[f"{prefix}loss"].append(loss.item())
        curves[f"{prefix}reward_margin"].append(margin.item())
        return loss

    for step in range(train.steps + 1):
        if step:
            order = rows_of_step(step, len(rows), train.global_batch, config.seed)
            measure([rows[index] for index in order], "").backward()
            curves["grad_norm"].append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
            curves["lr"].append(schedule.get_last_lr()[0])
            adam.step()
            schedule.step()
            adam.zero_grad()
        if step % train.eval_every == 0:
            with torch.no_grad():
                measure(held, "val_")
    return curves
