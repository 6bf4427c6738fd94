"""Evaluation without training: only the actor, the env and the reward are loaded."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ding_rlhf.bonus import run_folder
from ding_rlhf.bonus.envs import opened
from ding_rlhf.bonus.eval_schema import Evaluation, eval_sampling
from ding_rlhf.bonus.eval_subject import Subject, find_subject, with_changes
from ding_rlhf.bonus.ppof import PPOF
from ding_rlhf.bonus.validation import validate
from ding_rlhf.data import PromptSet
from ding_rlhf.distributed import Sharding
from ding_rlhf.errors import InputError
from ding_rlhf.evaluation import paired_difference
from ding_rlhf.evaluation.files import read_samples, write_report
from ding_rlhf.framework.files import locked, writable

if TYPE_CHECKING:
    from ding_rlhf.envs import ChatEnv
    from ding_rlhf.generation import Sampler

log = logging.getLogger(__name__)
_PROGRESS = ".progress"
_COMPARED = ("reward", "env", "system_prompt", "chat_template", "chat_template_kwargs")


@dataclass(frozen=True, repr=False)
class EvalReport:
    """What samples.json and summary.json in `folder` hold."""

    folder: Path
    samples: list[dict[str, Any]]
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"EvalReport({len(self.samples)} samples, in {self.folder})"


def evaluate(source: Any, cfg: Any = None, *, env: ChatEnv | None = None, resume: bool = True) -> EvalReport:
    """Answer and score the evaluation prompts of a run, a checkpoint, a task, or a config as a file or a dict.

    `cfg` goes on top: a config, or a list of "key=value". An interrupted evaluation goes on, if nothing has changed.
    `env` takes the place of `data.train`, as in `PPOF`.
    """
    return _reports([_Evaluation(find_subject(source, cfg, env), resume)])[0]


def compare(
    first: Any, second: Any, cfg: Any = None, *, env: ChatEnv | None = None, resume: bool = True
) -> dict[str, Any]:
    """Evaluate both, and write the paired difference, second less first, to comparison.json.

    Either may also be an earlier evaluation's samples.json, which is then read and not made again.
    """
    sides = [
        _stored_samples(source) or _Evaluation(find_subject(source, cfg, env), resume) for source in (first, second)
    ]
    stored = {side: read_samples(side) for side in sides if isinstance(side, Path)}
    jobs = [side for side in sides if isinstance(side, _Evaluation)]
    pass_score = jobs[-1].cfg.eval.pass_score if jobs else _pass_score_alone(cfg)
    if len(jobs) == 2 and jobs[0].shares_served_weights(jobs[1]):
        raise InputError("Both would be answered by the weights the servers hold. Set sampler.weights to push each.")
    if len(jobs) == 2 and (keys := jobs[0].differences(jobs[1])):
        log.warning("The two differ in more than their models: %s.", ", ".join(keys))
    folders = [side.parent if isinstance(side, Path) else side.folder / "eval" for side in sides]
    if folders[0].resolve() == folders[1].resolve():
        for job in jobs:
            job.subfolder = "first" if job is sides[0] else "second"
    made = iter(_reports(jobs))
    samples = [stored[side] if isinstance(side, Path) else next(made).samples for side in sides]
    first_name, second_name = (str(side) if isinstance(side, Path) else side.subject.name for side in sides)
    file = folders[1] / "comparison.json"
    found = {"first": first_name, "second": second_name, **paired_difference(samples[0], samples[1], pass_score)}

    def write() -> dict[str, Any]:
        with writable(file.parent):
            return write_report(file, found) | {"file": str(file)}

    return jobs[0].ranks.on_main(write) if jobs else write()


def _reports(jobs: list[_Evaluation]) -> list[EvalReport]:
    """All are checked before any begins, and each keeps its progress until all are done."""
    for job in jobs:
        job.check()
    reports = [job.report() for job in jobs]
    for job in jobs:
        job.ranks.on_main(functools.partial(shutil.rmtree, job.target / _PROGRESS, ignore_errors=True))
    return reports


def _stored_samples(source: Any) -> Path | None:
    """A samples file, or a folder that holds one and is neither a run nor a task."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser().absolute()
    if path.match("samples*.json"):
        return path
    files = [] if (path / "config.yaml").exists() else [path / "samples.json", path / "eval" / "samples.json"]
    return next(filter(Path.is_file, files), None)


def _pass_score_alone(cfg: Any) -> float:
    changes = with_changes({}, cfg)
    section = validate(changes.pop("eval", None), Evaluation)
    if changes or section.model_fields_set - {"pass_score"}:
        raise InputError("Both evaluations are already made, so eval.pass_score is the only key that can be set.")
    return section.pass_score


class _Evaluation(PPOF):
    """An agent that never builds its policy."""

    subfolder = ""  # of eval/, where two evaluations share a folder
    _trains = False

    def __init__(self, subject: Subject, resume: bool) -> None:
        self.subject, self._goes_on = subject, resume
        super().__init__(env=subject.env, cfg=subject.config)
        self._options["sharding"] = Sharding()  # whatever the launcher asks for: there is nothing to train

    def _read(self, name: str, key: str | None, layout: str | None = None) -> PromptSet:
        if "_only_prompts" not in vars(self):
            self._only_prompts = super()._read("train" if self.cfg.data.eval is None else "eval", key, layout)
        return self._only_prompts

    @property
    def ranks(self) -> Any:
        return self._ranks()

    def differences(self, other: _Evaluation) -> list[str]:
        ours, theirs = (
            {key: getattr(job.cfg, key) for key in _COMPARED} | eval_sampling(job.cfg) for job in (self, other)
        )
        return [key for key in ours if ours[key] != theirs[key]]

    def shares_served_weights(self, later: _Evaluation) -> bool:
        """Whether `later` names another model, but would be answered by the weights that served this one."""
        ours, theirs = self.cfg.sampler, later.cfg.sampler
        if ours is None or theirs is None or theirs.weights is not None or self.subject.name == later.subject.name:
            return False
        return ours.model == theirs.model and not set(ours.urls).isdisjoint(theirs.urls)

    @functools.cached_property
    def _fingerprint(self) -> str:
        return str(self.ranks.on_main(self.subject.fingerprint))

    @functools.cached_property
    def folder(self) -> Path:
        if self.cfg.exp_name:
            return super().folder
        self._check_models()  # a numbered folder is claimed at once, so not for a config that cannot run
        pattern = f"eval-*/eval/{_PROGRESS}/{self._fingerprint}"

        def choose() -> Path:
            unfinished = sorted(Path("runs").glob(pattern)) if self._goes_on else []
            return unfinished[-1].parents[2] if unfinished else run_folder.numbered_folder("eval", None)

        return Path(self.ranks.on_main(choose)).absolute()

    @property
    def target(self) -> Path:
        return self.folder / "eval" / self.subfolder

    def check(self) -> None:
        holds_run = (self.folder / "versions.json").exists()
        if holds_run and not self.subfolder and not (self.subject.run and self.subject.run.samefile(self.folder)):
            raise InputError(
                f"{self.folder} (exp_name) holds a training run, whose evaluation this would replace. Evaluate that "
                "folder for the trained model, or choose another exp_name."
            )
        self._check_models()

    def report(self) -> EvalReport:
        progress = self.target / _PROGRESS / self._fingerprint
        with contextlib.ExitStack() as stack:
            self.ranks.on_main(lambda: self._take_over(progress, stack))
            stack.enter_context(opened(self.eval_env, None))
            return self._measure(progress)

    def _take_over(self, progress: Path, stack: contextlib.ExitStack) -> None:
        stack.enter_context(locked(self.folder))
        with writable(self.folder):
            for stale in [old for old in progress.parent.glob("*") if old != progress or not self._goes_on]:
                if stale != progress:
                    log.info("An interrupted evaluation is dropped: its model, reward or settings were different.")
                shutil.rmtree(stale)
            progress.mkdir(parents=True, exist_ok=True)

    def _measure(self, progress: Path) -> EvalReport:
        from ding_rlhf.generation import SamplingParams
        from ding_rlhf.middleware.eval_progress import answer_in_parts
        from ding_rlhf.middleware.eval_report import write_evaluation
        from ding_rlhf.middleware.evaluator import answer_and_score, eval_metrics

        section, params = self.cfg.eval, SamplingParams(**eval_sampling(self.cfg))
        sampler, env, reward = self._sampler(progress), self.eval_env, self.eval_reward
        draws, overlong = env.first(section.max_rows, sampler, params)
        log.info("Evaluating %s on %d prompts of %s.", self.subject.name, len(draws), env.prompts.name)
        answer = functools.partial(answer_and_score, sampler, env, reward, section.n_samples, params)
        batch = answer_in_parts(draws, section.n_prompts or self.cfg.collect.n_prompts, answer, progress)

        def write() -> EvalReport:
            assert batch is not None
            settings = {"seed": self.cfg.seed, "n_samples": section.n_samples, **dataclasses.asdict(params)}
            heading = {"model": self.subject.name, "data": env.prompts.name, "sampling": settings}
            if servers := self.cfg.sampler:
                heading["sampler"] = {"server": servers.server, "urls": servers.urls, "pushed": bool(servers.weights)}
            written = write_evaluation(self.target, batch, heading | eval_metrics(batch, overlong), section.pass_score)
            return EvalReport(self.target, *written)

        return self.ranks.on_main(write)

    def _sampler(self, scratch: Path) -> Sampler:
        from ding_rlhf.bonus.served import server_pool, server_sampler
        from ding_rlhf.distributed.hardware import cast_parameters
        from ding_rlhf.distributed.randomness import seed_everything
        from ding_rlhf.model import LanguageVAC
        from ding_rlhf.policy.checkpoint import Checkpoint
        from ding_rlhf.policy.export import export_checkpoint
        from ding_rlhf.policy.sampler import PolicySampler
        from ding_rlhf.policy.served import ServedSampler

        seed_everything(self.cfg.seed)
        servers = self.cfg.sampler
        if servers is not None and servers.weights is None:
            log.info("No weights are pushed without sampler.weights, so the answers are from those the servers hold.")
            return server_sampler(self.cfg)
        checkpoint, exported = self.subject.checkpoint, scratch / "model"

        def export() -> None:
            if checkpoint and not exported.exists():
                export_checkpoint(Checkpoint(checkpoint), exported, self.cfg.model.trust_remote_code)

        if checkpoint:
            self.ranks.on_main(export)
            self.ranks.require_shared(scratch)
        model = LanguageVAC(str(exported) if checkpoint else self.cfg.model.actor, None, **self._model_options())
        sampler = PolicySampler(model)
        cast_parameters(model, model.compute_dtype)
        if servers is None or servers.weights is None:
            return sampler
        return ServedSampler(model, sampler, server_pool(servers), servers.weights)
