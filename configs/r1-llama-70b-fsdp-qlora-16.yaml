# 70B in NF4, sharded over 16 GPUs by FSDP2.
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Llama-70B
  quantize: nf4
data: {train: ../data/train.jsonl, max_length: 2048}
output: ../runs
lora: {rank: 8, alpha: 32}
train: {epochs: 1, global_batch: 64, lr: 1e-4}
parallel: {engine: fsdp, workers: 16}
