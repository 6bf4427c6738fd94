"""Reads and checks a suite's file, and expands its matrices into cases. docs/guides/benchmarks.md has the keys."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ding_rlhf.bench.micro import MICROBENCHMARKS
from ding_rlhf.bench.random_models import SHAPES
from ding_rlhf.bonus import PPOF
from ding_rlhf.config.files import read_mapping
from ding_rlhf.config.layers import apply_settings, load_layer, merge
from ding_rlhf.config.schema import Count, NonNegativeInt, Number, Positive, RLConfig, Section, Text, as_list
from ding_rlhf.config.stored import storable
from ding_rlhf.config.unused_settings import reset_superseded_settings
from ding_rlhf.config.validation import validate
from ding_rlhf.console import quiet_logs
from ding_rlhf.errors import InputError, blaming, check_choice, suggestion
from ding_rlhf.tasks.catalog import task_config

SMOKE_ITERATIONS, SMOKE_ROUNDS = 2, 3
_ENDLESS = 10**9  # iterations, where only the clock is to end a run
_ALL_MICRO = "microbenchmarks"


def _check_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,80}", text):
        raise ValueError("a name is up to 80 letters, digits, `_`, `-` and `.`, with no spaces")
    return text


class Budget(Section):
    """When an experiment's run ends: at whichever limit comes first."""

    iterations: Count | None = None
    seconds: Positive | None = None

    @model_validator(mode="after")
    def _check_has_limit(self) -> Self:
        if self.iterations is None and self.seconds is None:
            raise ValueError("it needs `iterations`, `seconds` or both")
        return self


class Experiment(Section):
    """A training run to make for each combination in `matrix`, and the criteria that each must meet."""

    name: Annotated[str, AfterValidator(_check_name)]
    task: Text | None = None
    config: Text | None = None
    random_model: Text | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    matrix: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    budget: Budget
    at_least: dict[str, Number] = Field(default_factory=dict)
    at_most: dict[str, Number] = Field(default_factory=dict)
    rounds: Count = 1
    retries: NonNegativeInt = 0
    timeout: Positive | None = None
    smoke: Literal["short", "whole", "skip"] = "short"

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if (self.task is None) == (self.config is None):
            raise ValueError("it needs either `task` or `config`")
        if self.timeout and self.timeout <= (self.budget.seconds or 0):
            raise ValueError("`timeout` must be above budget.seconds")
        for key, owner in (("exp_name", "--out"), ("max_iter", "budget"), ("max_epochs", "budget")):
            if key in self.settings or key in self.matrix:
                raise ValueError(f"`{key}` cannot be set here, since {owner} decides it")
        if both := self.settings.keys() & self.matrix.keys():
            raise ValueError(f"`{both.pop()}` is in both `settings` and `matrix`")
        return self


class SuiteFile(Section):
    """The top level of a suite's file."""

    experiments: Annotated[list[Experiment], BeforeValidator(as_list)] = Field(default_factory=list)
    microbenchmarks: Annotated[list[Text], BeforeValidator(as_list)] = Field(default_factory=list)
    rounds: Count = 8  # of the microbenchmarks
    threads: Count | None = None


@dataclass(frozen=True)
class Cell:
    """An experiment with one combination from its matrix."""

    experiment: Experiment  # with the budget and criteria of the suite's mode
    settings: dict[str, Any]  # the experiment's, and that combination
    base: Path  # the suite file's folder

    def config(self) -> dict[str, Any]:
        """Return the training config. Each process builds its own, since a Python config may not be picklable."""
        task, file, budget = self.experiment.task, Path(self.experiment.config or ""), self.experiment.budget
        given = load_layer(task_config(task) if task else self.base / file.expanduser(), RLConfig)
        config = apply_settings(given, list(self.settings.items()), RLConfig, self.base)
        # As with overrides, keys that the settings make unused are reset, and then those that the combination does.
        common = apply_settings(given, list(self.experiment.settings.items()), RLConfig, self.base)
        config = reset_superseded_settings(reset_superseded_settings(config, given), common)
        if budget.iterations or not (config.get("max_iter") or config.get("max_epochs")):
            config = merge(config, {"max_iter": budget.iterations or _ENDLESS})
        shape = self.experiment.random_model  # the run makes that model, and replaces this with its folder
        return merge(config, {"model": {"actor": shape}} if shape else {})


@dataclass(frozen=True)
class Case:
    """A microbenchmark or a cell, ready to run."""

    name: str
    rounds: int
    timeout: float
    definition: dict[str, Any]  # what two results must share for their figures to compare
    cell: Cell | None = None
    seed: int = 0


@dataclass(frozen=True)
class Suite:
    """The cases that are to run, from one file and the command's options."""

    file: Path
    smoke: bool
    threads: int | None
    cases: list[Case]
    skipped: list[str]  # by the smoke mode


def is_speed(metric: str) -> bool:
    """Return whether a metric is a time or a throughput, and so depends on the machine."""
    return metric.startswith(("time/", "tokens/per_second"))


def load_suite(file: Path, only: Sequence[str] = (), smoke: bool = False, rounds: int | None = None) -> Suite:
    """Read a suite, and check each chosen experiment's config and data, as `train` does before it loads a model."""
    given = read_mapping(file)
    if "model" in given and not given.keys() & SuiteFile.model_fields.keys():
        example = f"experiments: [{{name: mine, config: {file.name}, budget: {{iterations: 10}}}}]"
        raise InputError(f"{file} is a training config, not a suite. A suite beside it could be:\n  {example}")
    with blaming(str(file)):
        spec = validate(given, SuiteFile)
        cells = [(each, name, settings) for each in spec.experiments for name, settings in _expand_matrix(each)]
        _check_names(spec, [name for _, name, _ in cells], only)
        micro_rounds = rounds or (min(spec.rounds, SMOKE_ROUNDS) if smoke else spec.rounds)
        micro = [name for name in spec.microbenchmarks if not only or name in only or _ALL_MICRO in only]
        cases, skipped = [Case(name, micro_rounds, 300.0, {}) for name in micro], []
        for experiment, name, settings in cells:
            if only and name not in only and experiment.name not in only:
                continue
            cell = Cell(_for_smoke(experiment) if smoke else experiment, settings, file.resolve().parent)
            with blaming(f"experiment '{name}'"):
                case = _checked_case(name, cell, rounds)
            if smoke and experiment.smoke == "skip":
                skipped.append(name)
            else:
                cases.append(case)
        if not cases:
            raise InputError("There is nothing to run" + (", since the smoke mode skips it all." if skipped else "."))
    return Suite(file, smoke, spec.threads, cases, skipped)


def _expand_matrix(experiment: Experiment) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the settings of each combination."""
    for values in itertools.product(*experiment.matrix.values()):
        cell = dict(zip(experiment.matrix, values, strict=True))
        shown = ((key, storable(value, key)) for key, value in cell.items())
        label = ",".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in shown)
        yield experiment.name + (f"[{label}]" if label else ""), experiment.settings | cell


def _check_names(spec: SuiteFile, cells: list[str], only: Sequence[str]) -> None:
    """Refuse unknown and repeated names."""
    for name in spec.microbenchmarks:
        check_choice("microbenchmark", name, MICROBENCHMARKS)
    for each in spec.experiments:
        if (shape := each.random_model) and shape not in SHAPES:
            raise InputError(f"experiment '{each.name}': Unknown random_model '{shape}'. {suggestion(shape, SHAPES)}")
    names = [each.name for each in spec.experiments] + spec.microbenchmarks + [_ALL_MICRO]
    names += [cell for cell in cells if cell.endswith("]")]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"The name '{name}' is there twice.")
    for name in only:
        if name not in names:
            raise InputError(f"--only names '{name}', which is not in the suite. {suggestion(name, names)}")


def _for_smoke(experiment: Experiment) -> Experiment:
    """Return an experiment that runs once and has no criterion on speed, so that it passes on a busy machine."""
    changes: dict[str, Any] = {"rounds": 1}
    for key in ("at_least", "at_most"):
        bounds = getattr(experiment, key).items() if experiment.smoke == "whole" else ()
        changes[key] = {metric: bound for metric, bound in bounds if not is_speed(metric)}
    if experiment.smoke != "whole":
        iterations = min(experiment.budget.iterations or SMOKE_ITERATIONS, SMOKE_ITERATIONS)
        changes["budget"] = Budget(iterations=iterations, seconds=experiment.budget.seconds)
    return experiment.model_copy(update=changes)


def _checked_case(name: str, cell: Cell, rounds: int | None) -> Case:
    """Check a cell's config and data. Info logs are off, or every cell would describe the same data again."""
    experiment = cell.experiment
    with quiet_logs("bonus", "config", "data"):
        checked = PPOF(cfg=cell.config()).cfg
    if checked.max_iter == _ENDLESS and checked.learn.lr_schedule != "constant":
        raise InputError(f"A {checked.learn.lr_schedule} schedule must know where the run ends: set budget.iterations.")
    definition = experiment.model_dump(include={"task", "config", "random_model", "budget"}, exclude_none=True)
    definition["settings"] = {key: storable(value, key) for key, value in cell.settings.items()}
    timeout = experiment.timeout or 3600 + (experiment.budget.seconds or 0)
    return Case(name, rounds or experiment.rounds, timeout, definition, cell, checked.seed)
