# 70B with QLoRA: each of 8 GPUs of 64 GB holds the whole model in NF4.
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Llama-70B
  quantize: nf4
data: {train: ../data/train.jsonl, max_length: 2048}
output: ../runs
lora: {rank: 8, alpha: 32}
train: {epochs: 1, global_batch: 64, lr: 1e-4}
parallel: {engine: ddp, workers: 8}
