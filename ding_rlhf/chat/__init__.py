"""Talking to a trained model, beside the one that it started from."""
