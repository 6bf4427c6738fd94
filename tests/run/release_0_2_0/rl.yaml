algorithm: grpo
collect:
  answers_per_question: 2
  max_new_tokens: 4
  n_prompts: 4
data:
  train: prompts.csv
eval:
  freq: 2
  max_rows: 3
exp_name: rl
learn:
  gae_lambda: 0.9
  learning_rate: 0.01
log:
  rollouts: true
max_iter: 2
model:
  actor: start
precision: fp32
reward:
- function: rewards.py:vowels
