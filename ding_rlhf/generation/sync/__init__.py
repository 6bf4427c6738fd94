"""How the learner's weights reach a sampler."""
