"""How fast answers are sampled: one pass over the prompts, with no reward and no training."""
