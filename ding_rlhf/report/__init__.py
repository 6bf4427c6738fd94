"""`ding-rlhf report`: one self-contained HTML page that shows one or more runs, finished or live.

`run.py` reads a run's folder. `summary.py`, `charts.py` and `answers.py` each prepare a part of the page, and `page.py`
joins them with the template and scripts in `assets/`. Nothing here imports torch or loads a model.
"""

from ding_rlhf.report.page import write_report

__all__ = ["write_report"]
