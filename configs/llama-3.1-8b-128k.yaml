# Rows of 128,000 tokens on 8 GPUs of 80 GB. Each holds an eighth of a row.
model: {path: meta-llama/Llama-3.1-8B-Instruct}
data: {train: ../data/train.jsonl, max_length: 128000}
output: ../runs
lora: {rank: 16, alpha: 32}
train: {epochs: 1, global_batch: 4, lr: 1e-4}
parallel: {engine: fsdp, workers: 8, cp: 8}
