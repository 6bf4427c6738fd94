"""An error advises the argument in Python, and the flag on the command line."""

from pathlib import Path

import pytest
from click.testing import CliRunner

import launching
from ding_rlhf import InputError
from ding_rlhf.bonus import PPOF
from ding_rlhf.cli import main
from ding_rlhf.errors import on_command_line, option


def refusals(config, arguments=(), **options):
    """Return the message of one refusal on the command line, and then in Python."""
    result = CliRunner().invoke(main, ["train", launching.write(config), *arguments])
    assert result.exit_code == 2
    with pytest.raises(InputError) as raised:
        PPOF(cfg=config, **options).check()
    return result.output, str(raised.value)


def test_the_wording_goes_back_to_pythons_after_a_command_even_if_it_fails():
    with pytest.raises(KeyError), on_command_line():
        raise KeyError(option("allow_changes"))
    assert option("allow_changes") == "allow_changes=True"


def test_allow_changes_without_resume(config):
    shell, python = refusals(config, ["--allow-changes"], allow_changes=True)
    assert all(flag in shell and flag not in python for flag in ("--allow-changes", "--resume"))
    assert all(argument in python and argument not in shell for argument in ("allow_changes=True", "resume=True"))


def test_a_folder_that_holds_a_run(config):
    Path("run").mkdir()
    Path("run/versions.json").write_text('{"format_version": 2, "stage": "rl"}')
    Path("run/metrics.jsonl").write_text('{"iter": 1}\n')
    shell, python = refusals(config)
    assert ("--resume" in shell, "resume=True" in shell) == (True, False)
    assert ("--resume" in python, "resume=True" in python) == (False, True)


def test_a_supervised_stage_given_as_the_algorithm(config):
    shell, python = refusals(config | {"algorithm": "dpo"})
    assert "Run `ding-rlhf dpo`" in shell
    assert "Use ding_rlhf.bonus.DPO" in python
