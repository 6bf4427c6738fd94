data:
  held_out: 0.25
  train: pairs.jsonl
eval:
  freq: 2
exp_name: rm
learn:
  batch_size: 2
  learning_rate: 0.01
  lr_schedule: constant
max_iter: 2
model:
  base: start
precision: fp32
