# A 30B mixture of experts on 4 GPUs of 40 GB or more, each with a quarter of the experts.
model:
  path: Qwen/Qwen3-30B-A3B
  template_args: {enable_thinking: false}
data: {train: ../data/train.jsonl, max_length: 2048}
output: ../runs
lora: {rank: 8, alpha: 32}
train: {epochs: 2, global_batch: 16, lr: 1e-4}
parallel: {engine: megatron, workers: 4, ep: 4}
