"""The config: its schema, its files, overrides and presets. Nothing here imports torch."""
