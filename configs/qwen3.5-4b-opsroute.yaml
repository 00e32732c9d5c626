# Base against adapter on OpsRoute, a Chinese fault-triage task, on one GPU.
# The data is in github.com/runzhliu/aik8s, examples/llm-sft-lab; put its three files in data/opsroute/.
model:
  path: Qwen/Qwen3.5-4B
  template_args: {enable_thinking: false}
data:
  train: ../data/opsroute/train.jsonl
  validation: ../data/opsroute/validation.jsonl
  test: ../data/opsroute/test.jsonl
  max_length: 1024
output: ../runs
lora: {rank: 8, alpha: 32}
train: {steps: 120, global_batch: 8, lr: 1e-4, eval_every: 30}
blind_test:
  fields:
    prohibited_keyword: {contained_in: prohibited_action}
