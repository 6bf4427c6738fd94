"""Checks that refuse a run before any weights load: its models, its memory, its folders and its servers."""
