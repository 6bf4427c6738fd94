# SmolLM2-135M learns grade-school maths (Cobbe et al. 2021) by GRPO with LoRA, rewarded for the right final number.
# Sized for two cores, where so small a model solves few problems.
# Needs: math-verify
#
# Paths are relative to this file. Any key can be overridden on the command line: learn.learning_rate=1e-5.
algorithm: grpo  # compares the answers to one problem, so it needs no critic
max_iter: 20  # each samples a batch, scores it and learns from it
system_prompt: Solve the problem step by step, briefly. End with the answer as a number.
model:
  actor: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder
  lora: true  # train adapters only
data:
  train: openai/gsm8k:main  # a data set on the hub; or a file with `question` and `answer`
  eval: openai/gsm8k:main#test
reward:
  - {function: "reward.py:correct"}
collect: {n_prompts: 4, answers_per_question: 8, max_new_tokens: 128}  # an iteration's batch
eval: {freq: 10, max_rows: 32, temperature: 0}  # temperature 0 is greedy
