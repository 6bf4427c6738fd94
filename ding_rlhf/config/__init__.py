"""The config, from what a user writes to a validated object. Nothing here imports torch.

A config is read (`files`), merged with overrides (`layers`), laid over its algorithm's preset (`presets`), and checked
(`validation`, `unused_settings`) against the `schema`. `stored` gives the form in which a run keeps it.
"""
