"""Trains with Unsloth as its notebooks do. It runs in Unsloth's own environment; see peers.py."""

import json
import sys

from unsloth import FastLanguageModel  # isort: skip (it patches the others as they are imported)
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

job = json.loads(sys.argv[1])
model, tokenizer = FastLanguageModel.from_pretrained(
    job.pop("model"),
    max_seq_length=job["max_length"],
    load_in_4bit=False,
    use_gradient_checkpointing=job["gradient_checkpointing"],
)
model = FastLanguageModel.get_peft_model(
    model,
    r=job.pop("lora_rank"),
    lora_alpha=job.pop("lora_alpha"),
    lora_dropout=job.pop("lora_dropout"),
    use_gradient_checkpointing=job["gradient_checkpointing"],
)
with open(job.pop("dataset")) as lines:  # noqa: PTH123
    texts = [
        tokenizer.apply_chat_template(json.loads(x)["messages"], tokenize=False) for x in lines
    ]
rows = Dataset.from_dict({"text": texts})
SFTTrainer(model, args=SFTConfig(**job), train_dataset=rows, processing_class=tokenizer).train()
