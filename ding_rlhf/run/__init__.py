"""The run folder: its files, identity, checkpoints, exports and model card."""
