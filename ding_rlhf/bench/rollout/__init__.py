"""The rollout benchmark: how fast answers are sampled, in one pass over the prompts, with no reward and no training.

`benchmark` reads the config and makes the pass, `timing` measures one batch, and `results` keeps the files.
"""
