# `make demo`: a 135M model learns five invented fault codes, on two CPU cores.
name: triage
output: ../../runs
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  validation: validation.jsonl
  test: test.jsonl
train:
  steps: 45
  global_batch: 8
  lr: 1e-3
  eval_every: 15
