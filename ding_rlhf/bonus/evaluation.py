"""Evaluation without training: only the actor, the env and the reward are loaded."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ding_rlhf.atomic_files import explain_write_errors, lock_folder
from ding_rlhf.bonus.envs import open_env
from ding_rlhf.bonus.eval_target import Subject, find_subject, with_changes
from ding_rlhf.bonus.ppof import PPOF
from ding_rlhf.config.layers import as_dict, section_of
from ding_rlhf.config.schema import EvalSection
from ding_rlhf.config.stored import storable
from ding_rlhf.config.validation import validate
from ding_rlhf.data import PromptSet
from ding_rlhf.data.chat import template_clock
from ding_rlhf.distributed import Sharding
from ding_rlhf.errors import InputError, RunError
from ding_rlhf.evaluation import paired_difference
from ding_rlhf.run.changes import classify_changes, diff_configs, is_under
from ding_rlhf.run.evaluation import read_samples, write_report
from ding_rlhf.run.folder import RunFolder, new_numbered_folder, run_of
from ding_rlhf.run.identity import fingerprint_config, template_time
from ding_rlhf.run.trained_rows import CountTrained, trained_row_counter

if TYPE_CHECKING:
    from ding_rlhf.envs import ChatEnv
    from ding_rlhf.generation import Sampler

log = logging.getLogger(__name__)
_PROGRESS = ".progress"
_OF_A_RUN = "evaluations"  # eval/ there is training's own record
_ABOUT_PROMPTS = ("data/rows", "data/skipped", "data/available", "data/also_trained")
_COMPARED = ("env", "system_prompt", "chat_template", "chat_template_kwargs")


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
    if len(jobs) == 2 and (change := jobs[0].other_reward(jobs[1])):
        raise InputError(
            f"The two would be scored by different rewards, so their scores do not compare: the second {change}. Give "
            "both the same one as eval.reward."
        )
    if len(jobs) == 2 and (keys := jobs[0].differences(jobs[1])):
        log.warning("The two differ in more than their models: %s.", ", ".join(keys))
    if len(jobs) == 2 and jobs[0].folder.resolve() == jobs[1].folder.resolve():
        jobs[0].subfolder, jobs[1].subfolder = "first", "second"
    elif len(jobs) == 1 and next(iter(stored)).parent.resolve() == (jobs[0].folder / "eval").resolve():
        jobs[0].subfolder = "first" if jobs[0] is sides[0] else "second"
    for job in jobs:
        job.is_compared = True
    reports = _reports(jobs)
    made = iter(reports)
    samples = [stored[side] if isinstance(side, Path) else next(made).samples for side in sides]
    first_name, second_name = (str(side) if isinstance(side, Path) else side.subject.name for side in sides)
    found = {"first": first_name, "second": second_name, **paired_difference(samples[0], samples[1], pass_score)}
    made = iter(reports)
    summaries = [_summary_beside(side) if isinstance(side, Path) else next(made).summary for side in sides]
    found["prompts"] = {
        name: {key: value for key, value in summary.items() if key in _ABOUT_PROMPTS}
        for name, summary in zip(("first", "second"), summaries, strict=True)
    }

    def write() -> dict[str, Any]:
        folder = _folder_of_comparison(sides[1])
        with explain_write_errors(folder):
            return write_report(folder / "comparison.json", found) | {"file": str(folder / "comparison.json")}

    return jobs[0].ranks.on_main(write) if jobs else write()


def _folder_of_comparison(second: Path | _Evaluation) -> Path:
    if isinstance(second, _Evaluation):
        return second.target if second.is_in_a_run else second.folder / "eval"
    if second.parent.name == "eval" and _holds_run(run := second.parent.parent):
        return new_numbered_folder("eval", run / _OF_A_RUN)
    return second.parent


def _holds_run(folder: Path) -> bool:
    return (folder / "versions.json").exists()


def _summary_beside(samples: Path) -> dict[str, Any]:
    """Of stored samples. A run of an earlier release evaluated on its training prompts, unless it had data.eval."""
    summary: dict[str, Any] = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        summary |= json.loads(samples.with_name("summary.json").read_bytes())
    run = samples.parent.parent
    if "data/also_trained" not in summary and RunFolder(run).has_config():
        is_on_training = section_of(RunFolder(run).read_config(), "data").get("eval") is None
        summary["data/also_trained"] = summary.get("data/rows", 1) if is_on_training else 0
    return summary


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
    given = with_changes({}, cfg)
    section = validate(given.pop("eval", None), EvalSection)
    if given or section.model_fields_set - {"pass_score"}:
        raise InputError("Both evaluations are already made, so eval.pass_score is the only key that can be set.")
    return section.pass_score


class _Evaluation(PPOF):
    """An agent that never builds its policy."""

    subfolder = ""  # of eval/, where two evaluations share a folder
    is_compared = False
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
            {key: getattr(job.cfg, key) for key in _COMPARED} | job.cfg.eval_sampling() for job in (self, other)
        )
        return [key for key in ours if ours[key] != theirs[key]]

    def other_reward(self, other: _Evaluation) -> str | None:
        """The first way in which the other's reward gives other scores. A copy of the same code does not."""
        before, after = (storable({"reward": as_dict(job.cfg.reward)}) for job in (self, other))
        settings = list(diff_configs(before["reward"], after["reward"], other.cfg.reward, ("reward",)))
        found = classify_changes(
            settings, fingerprint_config(self.cfg, {}), fingerprint_config(other.cfg, {}), other.cfg
        )
        return next((change.text for change in found if change.new_scale and is_under(change.key, "reward")), None)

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
            return unfinished[-1].parents[2] if unfinished else new_numbered_folder("eval")

        return Path(self.ranks.on_main(choose)).absolute()

    @property
    def is_in_a_run(self) -> bool:
        return _holds_run(self.folder)

    @functools.cached_property
    def target(self) -> Path:
        """In a run's folder each evaluation gets a folder of its own, so that none replaces another."""
        if not self.is_in_a_run:
            return self.folder / "eval" / self.subfolder

        def choose() -> Path:
            unfinished = sorted((self.folder / _OF_A_RUN).glob(f"*/{_PROGRESS}/{self._fingerprint}"))
            return unfinished[-1].parents[1] if unfinished else new_numbered_folder("eval", self.folder / _OF_A_RUN)

        return Path(self.ranks.on_main(choose))

    def check(self) -> None:
        from ding_rlhf.preflight.memory import refuse_many_answers

        is_own_run = self.subject.run and self.is_in_a_run and self.subject.run.samefile(self.folder)
        if self.is_in_a_run and not (is_own_run or self.is_compared):
            raise InputError(
                f"{self.folder} (exp_name) holds a training run, but this would evaluate {self.subject.name}. Evaluate "
                "that folder for the trained model, or choose another exp_name."
            )
        section = self.cfg.eval
        prompts = min(len(self._eval_prompts), section.max_rows or len(self._eval_prompts))
        keys = f"eval.n_samples ({section.n_samples:,}) x the prompts ({prompts:,})"
        refuse_many_answers(keys, section.n_samples * prompts, self.cfg.eval_sampling()["max_new_tokens"])
        self._check_models()
        _ = self._count_trained

    @functools.cached_property
    def _trained_by(self) -> Path | None:
        """The RL run that the weights come from, also where a config names them."""
        run = self.subject.run or run_of(Path(self.cfg.model.actor))
        return run if run and RunFolder(run).has_config() and RunFolder(run).stage() == "rl" else None

    @functools.cached_property
    def _count_trained(self) -> CountTrained | None:
        if self._trained_by is None:
            return None
        return trained_row_counter(self._trained_by, self.cfg, self._prompts, self._split)

    def report(self) -> EvalReport:
        with contextlib.ExitStack() as stack:
            self.ranks.on_main(lambda: stack.enter_context(lock_folder(self.folder)))
            progress = self.target / _PROGRESS / self._fingerprint
            self.ranks.on_main(lambda: self._take_over(progress))
            moment = self.ranks.on_main(
                lambda: (self._trained_by and template_time(self._trained_by)) or template_clock.now()
            )
            stack.enter_context(template_clock.frozen_at(moment))
            stack.enter_context(open_env(self.eval_env, None))
            return self._measure(progress)

    def _take_over(self, progress: Path) -> None:
        with explain_write_errors(self.folder):
            for stale in [old for old in progress.parent.glob("*") if old != progress or not self._goes_on]:
                if stale != progress:
                    log.info("An interrupted evaluation is dropped: its model, reward or settings were different.")
                shutil.rmtree(stale)
            progress.mkdir(parents=True, exist_ok=True)

    def _measure(self, progress: Path) -> EvalReport:
        from ding_rlhf.generation import SamplingParams
        from ding_rlhf.middleware.evaluator import answer_and_score, eval_metrics, prompt_metrics
        from ding_rlhf.middleware.reward import finish_evaluation
        from ding_rlhf.run.eval_progress import answer_in_parts
        from ding_rlhf.run.evaluation import write_evaluation

        section, params = self.cfg.eval, SamplingParams(**self.cfg.eval_sampling())
        sampler, env, reward = self._sampler(progress), self.eval_env, self.eval_reward
        draws, overlong = env.sample(section.max_rows, sampler, params, section.shuffle)
        count = f"{len(draws)} of {len(env.prompts)}" if len(draws) < len(env.prompts) else len(draws)
        kind = "held-out prompts" if self._split.held_out is not None else "prompts"
        log.info("Evaluating %s on %s %s of %s.", self.subject.name, count, kind, env.prompts.name)
        answer = functools.partial(answer_and_score, sampler, env, reward, section.n_samples, params)
        batch = answer_in_parts(draws, section.n_prompts or self.cfg.collect.n_prompts, answer, progress)

        def write() -> EvalReport:
            assert batch is not None
            try:
                finish_evaluation(batch)
            except RunError:  # or the next try would take over these unscored answers
                shutil.rmtree(progress, ignore_errors=True)
                raise
            settings = {"seed": self.cfg.seed, "n_samples": section.n_samples, **dataclasses.asdict(params)}
            settings.pop("for_training", None)
            heading = {"model": self.subject.name, "data": env.prompts.name, "sampling": settings}
            if servers := self.cfg.sampler:
                heading["sampler"] = {"server": servers.server, "urls": servers.urls, "pushed": bool(servers.weights)}
            metrics = eval_metrics(batch, overlong) | prompt_metrics(env, draws, batch, overlong, self._count_trained)
            written = write_evaluation(self.target, batch, heading | metrics, section.pass_score)
            return EvalReport(self.target, *written)

        return self.ranks.on_main(write)

    def _sampler(self, scratch: Path) -> Sampler:
        from ding_rlhf.bonus.policy import server_pool, server_sampler
        from ding_rlhf.distributed.hardware import cast_parameters
        from ding_rlhf.distributed.randomness import seed_everything
        from ding_rlhf.generation.sync.push import PushingSampler
        from ding_rlhf.model import LanguageVAC
        from ding_rlhf.policy.sampler import PolicySampler
        from ding_rlhf.run.checkpoint import Checkpoint, export_checkpoint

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
        return PushingSampler(model, sampler, server_pool(servers), servers.weights)
