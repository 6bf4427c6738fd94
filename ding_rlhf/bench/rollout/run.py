"""The one pass over the prompts."""

from __future__ import annotations

import contextlib
import datetime
import logging
import os
from pathlib import Path
from typing import Any

from ding_rlhf.atomic_files import lock_folder
from ding_rlhf.bench.rollout.batch import Batch, Measurement
from ding_rlhf.bench.rollout.folder import Folder, refuse_to_overwrite, unfinished
from ding_rlhf.bench.rollout.job import Job
from ding_rlhf.bonus.envs import open_env
from ding_rlhf.errors import InputError, ResourceError, RunError, blaming
from ding_rlhf.run.folder import new_numbered_folder

log = logging.getLogger(__name__)
_DEAD_BATCHES = 3  # in a row without any answer: an outage, which must not use up the prompts


def measure(job: Job, resume: bool = True) -> Folder:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("bench rollout measures one process, or servers. Run it without torchrun or another launcher.")
    path = _choose_folder(job, resume)
    refuse_to_overwrite(path)  # before a lock is left in someone else's folder
    with lock_folder(path):
        folder = Folder(path, job.settings, resume)
        if folder.summary.get("finished"):
            log.warning("This benchmark was finished earlier, so nothing is sampled. --restart measures it again.")
            return folder
        about = _about(job, folder.summary)
        with open_env(job.env, None):
            folder.begin(about)
            try:
                _sample_the_rest(job, folder)
            except BaseException:
                with contextlib.suppress(RunError):
                    folder.write_summary(finished=False)
                raise
        folder.write_summary(finished=True, rows_read=len(job.prompts))
    return folder


def _choose_folder(job: Job, resume: bool) -> Path:
    if job.cfg.exp_name:
        return Path(job.cfg.exp_name).expanduser()
    if resume and (found := unfinished(job.settings)):
        return found
    _check_sampler(job)  # a numbered folder is claimed at once, so not for a config that cannot run
    return new_numbered_folder("rollout")


def _check_sampler(job: Job) -> None:
    from ding_rlhf.envs.chat import room_for_prompt

    context = job.sampler.context
    with blaming("collect.max_new_tokens"):
        room_for_prompt(context, job.params.max_new_tokens)


def _about(job: Job, earlier: dict[str, Any]) -> dict[str, Any]:
    _check_sampler(job)
    ran_on = _hardware(job)
    if earlier.get("ran_on", ran_on) != ran_on:
        raise InputError(
            f"The benchmark began on {earlier['ran_on']}, and would go on with {ran_on}. Pass --restart, or choose "
            "another exp_name."
        )
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"began": earlier.get("began", now), "ran_on": ran_on, "rows": len(job.prompts)}


def _hardware(job: Job) -> str:
    import torch

    from ding_rlhf.generation import LocalSampler

    if not isinstance(job.sampler, LocalSampler):
        return f"{job.settings['sampler.server']} servers"
    model = job.sampler.model
    precision = "fp32" if model.hf.dtype == torch.float32 else "bf16"
    if model.device.type == "cuda":
        return f"{torch.cuda.get_device_name(model.device)} ({precision})"
    return f"{torch.cpu.get_capabilities().get('cpu_name', 'a CPU')} ({precision}, threads: {torch.get_num_threads()})"


def _sample_the_rest(job: Job, folder: Folder) -> None:
    from ding_rlhf.bench.rollout.timing import sample_batch

    env, rows = job.env, len(job.prompts)
    if folder.batches:
        env.load_state_dict({"taken": folder.batches[-1].rows_read, "rows": rows})
        log.info("Going on with %s from batch %d.", folder.path, len(folder.batches))
    held: list[Batch] = []  # without any answer, until it is known whether the servers or the prompts are at fault
    while not env.exhausted:
        draws, overlong = env.draw(job.cfg.collect.n_prompts, job.sampler, job.params)
        if not draws:
            break
        measured = Measurement(len(folder.batches) + len(held), env.state_dict()["taken"], overlong["cut"])
        held.append(sample_batch(job, draws, measured))
        log.info(_progress(measured, rows))
        while held and any(measured.lengths):
            folder.add(held.pop(0))
        if len(held) == _DEAD_BATCHES:
            break
    if held and (len(held) == _DEAD_BATCHES or not folder.batches):
        raise ResourceError(
            f"Every request from batch {len(folder.batches)} on has failed, and those batches are not recorded. Run "
            f"the same command to try them again. The last error: {list(held[-1].measured.errors)[-1]}"
        )
    for batch in held:
        folder.add(batch)


def _progress(batch: Measurement, rows: int) -> str:
    speed = f"{batch.tokens} tokens in {batch.seconds:.2f} s  {batch.tokens / batch.seconds:.0f} tokens/s"
    failed = f"  {batch.failed} failed" if batch.failed else ""
    return f"batch {batch.batch_index}  rows {batch.rows_read}/{rows}  {speed}{failed}"
