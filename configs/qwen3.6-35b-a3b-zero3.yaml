# A 35B mixture of experts on 8 GPUs, with DeepSpeed. qwen3.6-35b-a3b-ep8.yaml sends far less.
model:
  path: Qwen/Qwen3.6-35B-A3B
  template_args: {enable_thinking: false}
data: {train: ../data/train.jsonl, max_length: 2048}
output: ../runs
# `targets: attention` leaves the experts alone, for a far smaller adapter.
lora: {rank: 8, alpha: 32, targets: all-linear}
train: {epochs: 2, global_batch: 32, lr: 1e-4}
parallel: {engine: deepspeed, zero: 3, workers: 8}
