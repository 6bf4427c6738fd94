from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import ding_rlhf
from ding_rlhf.bonus import DPO, PPOF, SFT, RewardTrainer, rehearsal
from ding_rlhf.bonus.agent import Agent
from ding_rlhf.cli.bench import bench
from ding_rlhf.cli.chat import chat
from ding_rlhf.cli.data import data
from ding_rlhf.cli.evaluate import evaluate
from ding_rlhf.cli.exit_codes import Commands
from ding_rlhf.cli.launch import launch, nproc_option
from ding_rlhf.cli.report import report
from ding_rlhf.cli.results import print_needs, print_outcome
from ding_rlhf.cli.serve import serve_reward
from ding_rlhf.cli.stopping import exiting_on_signals, refuse_run_of_another_command, train_resumably
from ding_rlhf.cli.tasks import init, tasks
from ding_rlhf.config.layers import apply_overrides, load_layer, section_of
from ding_rlhf.config.schema import RLConfig, RunConfig
from ding_rlhf.config.unused_settings import reset_superseded_settings
from ding_rlhf.errors import InputError
from ding_rlhf.tasks.finding import is_task, task_config

_TRAINING_HELP = (
    "A config is a YAML, JSON or Python file. KEY=VALUE overrides any of its keys, as in max_iter=10 "
    "learn.learning_rate=1e-5. With --resume, a run's folder may stand in for it."
)
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


@click.group("ding-rlhf", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ding_rlhf.__version__)
@click.option("--local_rank", hidden=True, expose_value=False)  # from DeepSpeed's launcher, which sets LOCAL_RANK too
def main() -> None:
    """RLHF as a short list of middleware.

    For a first run, try `ding-rlhf train sentiment`.
    """


def _training_command(name: str, metavar: str) -> Callable[[Callable[..., Agent]], click.Command]:
    """Makes a command of a function that gives the agent for a source, overrides and the options of a resume."""

    def decorate(agent_for: Callable[..., Agent]) -> click.Command:
        @main.command(name, help=f"{agent_for.__doc__}\n\n{_TRAINING_HELP}")
        @click.argument("source", metavar=metavar)
        @click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
        @click.option("--resume", is_flag=True, help="Go on from the run folder's latest checkpoint.")
        @click.option("--allow-changes", is_flag=True, help="Resume though the data, reward or evaluation has changed.")
        @nproc_option
        @click.option("--dry-run", is_flag=True, help="Check the run, and print the memory needed on --nproc ranks.")
        @exiting_on_signals()
        def command(
            source: str, overrides: tuple[str, ...], resume: bool, allow_changes: bool, nproc: int | None, dry_run: bool
        ) -> None:
            refuse_run_of_another_command(name, source)
            if (nproc or 1) > 1 and not dry_run:
                arguments = [
                    name,
                    *["--resume"] * resume,
                    *["--allow-changes"] * allow_changes,
                    "--",
                    source,
                    *overrides,
                ]
                sys.exit(launch(arguments, nproc or 1, saves_at_signal=True))
            agent, is_main = agent_for(source, overrides, resume, allow_changes), os.environ.get("RANK", "0") == "0"
            if dry_run:
                _dry_run(agent, nproc or int(os.environ.get("WORLD_SIZE", "1")), is_main)
                return
            folder = train_resumably(agent, name, source, overrides).folder
            if is_main:
                print_outcome(folder, getattr(agent.cfg.log, "examples", 0))

        return command

    return decorate


def _dry_run(agent: Agent, ranks: int, is_main: bool) -> None:
    agent.rehearse()
    rehearsal.check_edited_order(agent)
    if is_main:
        print_needs(agent.needs(ranks), ranks)
    # These follow the table, which is of use also where the run is meant for another machine.
    agent.check_fits(ranks)
    rehearsal.check_folders(agent)
    rehearsal.reach_servers(agent)


def _config(source: str, overrides: tuple[str, ...], schema: type[RunConfig], resume: bool) -> dict[str, Any]:
    """From a config file, or from a run folder that is to be resumed."""
    path = Path(source)
    if (path / "versions.json").exists():
        if not resume:
            raise InputError(f"{source} is a run folder. Go on with it by --resume.")
        config = {**load_layer(path / "config.yaml", schema), "exp_name": source}
    elif path.suffix.lower() in _DATA_SUFFIXES and not path.is_dir():
        raise InputError(f"{source} is data, not a config. Give a YAML file that names it as data.train.")
    else:
        config = load_layer(path / "config.yaml" if path.is_dir() else path, schema)
    base, config = config, apply_overrides(config, overrides, schema)
    if schema is RLConfig:
        config = reset_superseded_settings(config, base)
    _refuse_config_of_another_stage(config, schema)
    return config


def _refuse_config_of_another_stage(config: dict[str, Any], schema: type[RunConfig]) -> None:
    """It would be refused key by key, which hides the cause."""
    own, other = ("actor", "base") if schema is RLConfig else ("base", "actor")
    if other in (model := section_of(config, "model")) and own not in model:
        raise InputError(
            f"The config sets model.{other}, so it may be for another command: `train` takes model.actor, and `sft`, "
            "`train-reward` and `dpo` take model.base."
        )


@_training_command("train", "TASK_OR_CONFIG")
def train(source: str, overrides: tuple[str, ...], resume: bool, allow_changes: bool) -> Agent:
    """Train by RL, on a ready task or a config."""
    task = source if is_task(source) else None
    config = _config(str(task_config(task)) if task else source, overrides, RLConfig, resume)
    return PPOF(task, cfg=config, resume=resume, allow_changes=allow_changes)


@_training_command("sft", "CONFIG")
def sft(source: str, overrides: tuple[str, ...], resume: bool, allow_changes: bool) -> Agent:
    """Fine-tune a model on demonstrations."""
    return SFT(_config(source, overrides, SFT.schema, resume), resume=resume, allow_changes=allow_changes)


@_training_command("train-reward", "CONFIG")
def train_reward(source: str, overrides: tuple[str, ...], resume: bool, allow_changes: bool) -> Agent:
    """Train a reward model on preferences."""
    return RewardTrainer(
        _config(source, overrides, RewardTrainer.schema, resume), resume=resume, allow_changes=allow_changes
    )


@_training_command("dpo", "CONFIG")
def dpo(source: str, overrides: tuple[str, ...], resume: bool, allow_changes: bool) -> Agent:
    """Tune a model on preferences, by DPO."""
    return DPO(_config(source, overrides, DPO.schema, resume), resume=resume, allow_changes=allow_changes)


@click.command()
@click.argument("source", metavar="RUN_OR_CHECKPOINT", type=click.Path(exists=True, path_type=Path))
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--trust-remote-code", is_flag=True, help="Run the model's own code, if it brings any.")
def export(source: Path, folder: Path, trust_remote_code: bool) -> None:
    """Write a checkpoint as a plain Hugging Face model.

    Given a run, it takes the latest checkpoint. FOLDER must be new or empty.
    """
    from ding_rlhf.run.checkpoint import Checkpoint, export_checkpoint

    checkpoint = Checkpoint.find(source)
    export_checkpoint(checkpoint, folder, trust_remote_code)
    click.echo(f"Exported {checkpoint.path} to {folder}")


for _command in (report, chat, evaluate, export, data, tasks, init, serve_reward, bench):
    main.add_command(_command)
