"""Conversations to tokens and masks."""
