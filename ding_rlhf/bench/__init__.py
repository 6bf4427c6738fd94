"""Benchmarks: `bench suite` checks learning and speed, `bench compare` two of its results, `bench rollout` a sampler.

| Module | Holds |
|---|---|
| `suite_file` | A suite's YAML, checked and expanded into cases |
| `suite` | Running those cases in rounds |
| `isolation` | A process for each run |
| `experiment`, `micro` | The two kinds of case: a training run, and a microbenchmark |
| `calibration` | The machine's own speed, by which measured speeds are divided |
| `results`, `markdown` | The stored result and history, and their tables |
| `compare` | The test of whether two results differ |
| `random_models` | Models with random weights, so that nothing is downloaded |
| `rollout/` | The rollout benchmark |
"""
