"""Runs first in every Python that a test starts, since conftest puts this folder on PYTHONPATH."""

import gc

# At the default of 700, collections that find nothing take a fifth of the time to import torch and transformers.
gc.set_threshold(100_000)
