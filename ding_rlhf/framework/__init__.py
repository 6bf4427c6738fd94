"""The task loop, which passes a context through a list of middleware. Importing it does not import torch."""

from ding_rlhf.framework.context import Context, OnlineRLContext
from ding_rlhf.framework.pipeline import Pipeline
from ding_rlhf.framework.signals import Interrupted
from ding_rlhf.framework.step import Middleware, declare, run_once
from ding_rlhf.framework.task import Task, task

__all__ = ["Context", "Interrupted", "Middleware", "OnlineRLContext", "Pipeline", "Task", "declare", "run_once", "task"]
