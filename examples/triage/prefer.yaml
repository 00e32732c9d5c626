# The second stage, after `make demo`: preference pairs send some services' faults to another team.
name: triage-rerouted
output: ../../runs
model:
  adapter: ../../runs/triage
data:
  train: pairs.jsonl
  test: pairs-test.jsonl
train:
  objective: orpo
  steps: 60
  lr: 2e-4
  eval_every: 20
