# SmolLM2-135M learns by PPO to sound upbeat in dialogues of several turns. Sized for two cores.
#
# Paths are relative to this file. Any key can be overridden on the command line: learn.learning_rate=1e-5.
max_iter: 20  # each samples a batch, scores it and learns from it
model:
  actor: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder
  critic: shared  # a value head on the actor
data:
  train: train.json  # in MOSS-RLHF's layout: lists of turns, the user's first
  eval: valid.json
# The reward model is a small sentiment classifier. For helpfulness, put in one from `ding-rlhf train-reward`.
reward:
  - {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, name: upbeat}
collect: {n_prompts: 8, answers_per_question: 3, max_new_tokens: 40}  # an iteration's batch
learn:
  learning_rate: 2.0e-5
  critic_learning_rate: 6.0e-4  # the value head starts at zero, and has to catch up
log:
  ignore_warnings: [truncation]  # answers are kept short to save time
