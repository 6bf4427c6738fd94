# The project's own suite: ding-rlhf bench suite configs/bench/suite.yaml [--smoke]
threads: 1  # a second thread waits for whichever core is busier, which multiplies the noise
rounds: 8
microbenchmarks: [gae, packing, sampling, token_choice, losses, loop]
experiments:
  # Does each algorithm learn? Chance gives a reward of 0.25.
  - name: learn
    config: tiny.yaml
    random_model: tiny
    matrix:
      algorithm: [ppo, grpo, rloo, reinforce_pp, dr_grpo, dapo, gspo]
    budget: {iterations: 30}
    at_least: {reward/mean: 0.6}
    retries: 1
    timeout: 300
    smoke: whole

  # Are the sampler and the learner as fast as they were? The floors catch a collapse; `bench compare` sees the rest.
  - name: speed
    config: tiny.yaml
    random_model: tiny
    settings: {collect.max_new_tokens: 8, learn.learning_rate: 1.0e-6}
    matrix:
      algorithm: [ppo, grpo]
    budget: {iterations: 16}
    at_least: {tokens/per_second/sampling: 1000, tokens/per_second/learning: 1000}
    rounds: 8
    timeout: 300

  # A real model and reward model. It downloads both.
  - name: sentiment
    task: sentiment
    budget: {iterations: 86}
    at_least: {eval/reward/mean: 0.8, tokens/per_second/sampling: 50, tokens/per_second/learning: 20}
    at_most: {kl/mean: 8}
    retries: 1
    timeout: 5400
    smoke: skip
