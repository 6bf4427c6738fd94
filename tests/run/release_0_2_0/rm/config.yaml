exp_name: rm
seed: 0
max_iter: 2
max_epochs: null
precision: fp32
chat_template: null
chat_template_kwargs: {}
system_prompt: null
checkpoint:
  freq: 200
  keep: 2
distributed:
  zero_stage: null
  offload_optimizer: null
  offload_parameters: null
  frozen: null
  deepspeed_config: null
  timeout: 1800.0
middleware: []
model:
  lora: null
  gradient_checkpointing: false
  token_budget: null
  path: auto
  trust_remote_code: false
  base: $HERE/start
data:
  train: $HERE/pairs.jsonl
  eval: null
  layout: null
  shuffle: true
  overlong: cut
  held_out: 0.25
  max_tokens: null
learn:
  learning_rate: 0.01
  lr_schedule: constant
  warmup_iters: 0
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  grad_norm: 1.0
  batch_size: 2
  centring_weight: 0.0
eval:
  freq: 2
  max_rows: 2000
log:
  every: 10
  tensorboard: false
  wandb: null
