# A 284B mixture of experts on one node of 8 GPUs of 80 GB. Each holds an eighth of the experts, in FP4.
model:
  path: deepseek-ai/DeepSeek-V4-Flash
  # If its files hold no Jinja chat template, name yours.
  # template: ../data/deepseek-v4.jinja
data: {train: ../data/train.jsonl, max_length: 2048}
output: ../runs
lora: {rank: 16, alpha: 32}
train: {epochs: 1, global_batch: 16, micro_batch: 1, recompute: true, lr: 1e-4}
parallel: {engine: fsdp, workers: 8, ep: 8}
