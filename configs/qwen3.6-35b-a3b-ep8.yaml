# A 35B mixture of experts on 8 GPUs. Each holds an eighth of the experts, which are never gathered.
model:
  path: Qwen/Qwen3.6-35B-A3B
  template_args: {enable_thinking: false}
data: {train: ../data/train.jsonl, max_length: 2048}
output: ../runs
lora: {rank: 8, alpha: 32}
train: {epochs: 2, global_batch: 32, lr: 1e-4}
parallel: {engine: fsdp, workers: 8, ep: 8}
