# 70B unquantized, sharded over 16 GPUs by ZeRO-3.
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Llama-70B
data: {train: ../data/train.jsonl, max_length: 2048}
output: ../runs
lora: {rank: 8, alpha: 32}
train: {epochs: 1, global_batch: 64, lr: 1e-4}
parallel: {engine: deepspeed, zero: 3, workers: 16}
