# A 30B mixture of experts on one GPU of 24 GB. Its experts are in NF4 too.
# An L4 or an A10G offers only 22 GiB. There, set lora.rank=4 or lora.targets=attention.
model:
  path: Qwen/Qwen3-30B-A3B
  quantize: nf4
  template_args: {enable_thinking: false}
data: {train: ../data/train.jsonl, max_length: 2048}
output: ../runs
lora: {rank: 8, alpha: 32}
train: {epochs: 2, global_batch: 16, lr: 1e-4}
