"""Packed attention, the chunked output head and lean layers, for stock Hugging Face models."""
