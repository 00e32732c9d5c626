# `raysft sweep` on a pool of GPUs: each takes trial after trial, and nodes that join are used.
model:
  path: Qwen/Qwen3.5-4B
  template_args: {enable_thinking: false}
data: {train: ../data/train.jsonl, test: ../data/test.jsonl, max_length: 2048}
output: ../runs
train: {steps: 540, global_batch: 16, eval_every: 20, warmup: 0.03}
sweep:
  space:
    train.lr: {loguniform: [2e-5, 2e-3]}
    lora.rank: [8, 16, 32, 64]
  search: optuna
  trials: 27
  concurrent: 8
  minutes: 240
