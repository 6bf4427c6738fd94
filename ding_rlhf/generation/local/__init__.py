"""The sampler that runs in this process."""
