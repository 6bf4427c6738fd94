"""Conversations to token ids and loss masks, and ids back to text. `ChatFormat`, in format.py, is the way in."""
