# `raysft sweep examples/triage/sweep.yaml`: twelve trials of the demo, on a laptop's CPU.
name: triage-sweep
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
  eval_every: 5
sweep:
  space:
    train.lr: [1e-4, 3e-4, 1e-3, 3e-3]
    lora.rank: [4, 8, 16]
